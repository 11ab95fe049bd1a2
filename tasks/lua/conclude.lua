-- End one try, in the same script as its settlement. Takes effect once.
-- Keys:      call:<task> (see claim.lua)
-- Arguments: task, hold, attempts, waits, outcome (JSON, when there will be no further try)
-- Reply:     {}
local key = P .. 'call:' .. A.task
if redis.call('HGET', key, 'hold') ~= A.hold then return end
redis.call('HDEL', key, 'hold', 'sent')
if A.outcome then
  redis.call('HSET', key, 'outcome', A.outcome)
else
  redis.call('HSET', key, 'attempts', A.attempts, 'waits', A.waits)
end
