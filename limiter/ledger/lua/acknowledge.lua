-- Moves a registered consumer's cursor forward, never back.
-- Keys:      events, events:seq, events:consumers
-- Arguments: name, seq, id (of that event; left out to pass over events that were dropped)
-- Reply:     empty.
-- Uses: oldest
local cursor = redis.call('HGET', P .. 'events:consumers', A.name)
if not cursor or tonumber(string.match(cursor, '^%d+')) >= A.seq then return end
local dropped = last_dropped()
-- If Redis lost this event with its last writes, its seq now belongs to another that has not been read.
if A.seq > dropped and not (A.id and redis.call('XRANGE', P .. 'events', A.id, A.id)[1]) then return end
redis.call('HSET', P .. 'events:consumers', A.name, string.format('%d %s', A.seq, A.id or '0-0'))
