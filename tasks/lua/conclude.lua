-- End one try, in the same script as its settlement. Takes effect once.
-- Keys:      call:<task> (see claim.lua)
-- Arguments: task, hold, field ("tries", or "outcome" when there will be no further try), value (JSON)
-- Reply:     {}
local key = P .. 'call:' .. A.task
if redis.call('HGET', key, 'hold') ~= A.hold then return end
redis.call('HDEL', key, 'hold', 'sent')
redis.call('HSET', key, A.field, A.value)
