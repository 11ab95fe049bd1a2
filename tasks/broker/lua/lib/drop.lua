-- Dropping a flow's queued messages.
-- Uses: queue

-- Says how many there were.
local function queue_drop(flow)
  local rank, group = flow:match('^(%d)([^\n]*\n[^\n]*)')
  local length = redis.call('LLEN', queue_list(flow))
  redis.call('UNLINK', queue_list(flow))
  redis.call('ZREM', P .. 'queue-flows:' .. rank .. group, flow)
  if length > 0 and redis.call('HINCRBY', P .. 'queue-depth', group, -length) <= 0 then
    redis.call('HDEL', P .. 'queue-depth', group)
    redis.call('ZREM', P .. 'queue-groups', group)
  end
  return length
end
