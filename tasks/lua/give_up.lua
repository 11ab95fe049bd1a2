-- End an overdue task that no worker has, so that the worker which gets its message will send nothing.
-- Keys:      call:<task> (see broker/lua/record/claim.lua), which gains overdue; task-waits; task-wait:<task>;
--            task-request:<task> (read)
-- Arguments: task, fingerprint, outcome, ttl_s
-- Reply:     {has_ended}, or {} if it is left to its worker
local key = P .. 'call:' .. A.task
local hold, outcome, tries = unpack(redis.call('HMGET', key, 'hold', 'outcome', 'tries'))
-- Once part of the answer is paid for, the task waits for the rest.
if hold or outcome or tries and tries:find('"hops":', 1, true) then return end
if redis.call('GET', P .. 'task-request:' .. A.task) ~= A.fingerprint then return end
redis.call('HSET', key, 'request', A.fingerprint, 'outcome', A.outcome, 'overdue', 1)
redis.call('EXPIRE', key, A.ttl_s)
redis.call('ZREM', P .. 'task-waits', A.task)
redis.call('DEL', P .. 'task-wait:' .. A.task)
return {has_ended = true}
