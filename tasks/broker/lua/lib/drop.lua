-- Dropping a flow's queued messages.
-- Uses: queue

-- Says how many there were.
local function queue_drop(flow)
  local length = redis.call('LLEN', queue_list(flow))
  redis.call('UNLINK', queue_list(flow))
  queue_shrank(flow, length)
  return length
end
