-- Registers a consumer of events just before the oldest one kept, unless it is registered already.
-- Keys:      events, events:seq, events:consumers
-- Arguments: name, most (consumers)
-- Reply:     cursor ("<seq> <id>" of the last event read), dropped (the seq of the last event no longer kept); or full.
-- Uses: oldest
local consumers = P .. 'events:consumers'
local dropped = last_dropped()
local cursor = redis.call('HGET', consumers, A.name)
if not cursor then
  if redis.call('HLEN', consumers) >= A.most then return {full = true} end
  cursor = string.format('%d 0-0', dropped)
  redis.call('HSET', consumers, A.name, cursor)
end
return {cursor = cursor, dropped = dropped}
