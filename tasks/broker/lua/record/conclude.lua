-- End one try, in the same script as its settlement. Takes effect once.
-- Keys:      call:<task> (see claim.lua)
-- Arguments: task, hold, ttl_s, and as JSON at most one of: tries, outcome (when there will be no further try)
-- Reply:     {} or {erased}
local key = P .. 'call:' .. A.task
if redis.call('HGET', key, 'hold') ~= A.hold then return {erased = redis.call('HGET', key, 'erased') or nil} end
redis.call('HDEL', key, 'hold', 'sent')
if A.outcome then
  redis.call('HSET', key, 'outcome', A.outcome)
else
  if A.tries then redis.call('HSET', key, 'tries', A.tries) end
  -- The message goes back to the broker, where it may be purged. Losing the record then loses only a count of tries.
  redis.call('EXPIRE', key, A.ttl_s)
end
