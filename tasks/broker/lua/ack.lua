-- Forget a message whose task is over. Takes effect once.
-- Keys:      see lib/queue.lua
-- Arguments: lease, frees_budget (the task's flow may be asleep until one of its calls ends)
-- Reply:     {}, or {stop} if the lease had ended: the message may then be on its way to another worker
-- Uses: queue
if redis.call('ZREM', P .. 'queue-leases', A.lease) == 0 then return {stop = true} end
redis.call('DEL', P .. 'queue-out:' .. A.lease)
if A.frees_budget then
  local flow = queue_home(A.lease)
  local turns = queue_turns(flow)
  if (tonumber(redis.call('ZSCORE', turns, flow)) or 0) > ASLEEP then redis.call('ZADD', turns, NOW_US, flow) end
end
