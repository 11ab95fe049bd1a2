-- With the acknowledgement: drop the task's record, and leave a mark for a second copy of its message.
-- The mark matters only where the result is ignored or forgotten, and such copies are queued close together.
-- Keys:      call:<task> (see claim.lua), task-request:<task> (see put.lua)
-- Arguments: task, owner, publication, fingerprint, and optionally spent_key (to be dropped with the record)
-- Reply:     {}
local key, pending = P .. 'call:' .. A.task, P .. 'task-request:' .. A.task
local owner = redis.call('HGET', key, 'owner')
if owner and owner ~= A.owner then return end
if redis.call('GET', pending) == A.fingerprint then redis.call('DEL', pending) end
if not owner then return end
redis.call('UNLINK', key, A.spent_key or key)
redis.call('HSET', key, 'closed', A.publication)
redis.call('EXPIRE', key, 600)
