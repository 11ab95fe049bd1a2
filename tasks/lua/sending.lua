-- Note that the request is about to leave, so that a worker who takes over books it as "outcome unknown".
-- Keys:      call:<task> (see claim.lua), queue-leases (read)
-- Arguments: task, owner, leased (false outside a worker)
-- Reply:     {} or {stop} when the task has been given to another worker
local key = P .. 'call:' .. A.task
if redis.call('HGET', key, 'owner') ~= A.owner or A.leased and not redis.call('ZSCORE', P .. 'queue-leases', A.owner) then
  return {stop = true}
end
redis.call('HSET', key, 'sent', 1)
