-- Pass paid vectors from a call that failed to the next call for the same inputs, by way of the spare key.
-- Keys:      vectors:<task> (see keep_vectors.lua), vectors-spare:<fingerprint>
-- Arguments: task, fingerprint, sets_aside (else it takes the spare ones, unless the task has its own)
-- Reply:     the task's {done, totals}, or {} if it has no vectors
local own, spare = P .. 'vectors:' .. A.task, P .. 'vectors-spare:' .. A.fingerprint
local from, to = spare, own
if A.sets_aside then from, to = own, spare end
if redis.call('EXISTS', from) == 1 then redis.call(A.sets_aside and 'RENAME' or 'RENAMENX', from, to) end
local done, totals = unpack(redis.call('HMGET', own, 'done', 'totals'))
return {done = tonumber(done), totals = totals or nil}
