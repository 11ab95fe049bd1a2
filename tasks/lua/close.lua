-- With the acknowledgement: drop the task's record, and leave a mark for a second copy of its message.
-- The mark matters only where the result is ignored or forgotten, and such copies are queued close together.
-- Keys:      call:<task> (see claim.lua)
-- Arguments: task, owner, publication
-- Reply:     {}
local key = P .. 'call:' .. A.task
if redis.call('HGET', key, 'owner') ~= A.owner then return end
redis.call('DEL', key)
redis.call('HSET', key, 'closed', A.publication)
redis.call('EXPIRE', key, 600)
