-- Keep the vectors of one request, in the script that charges it. Takes effect once.
-- Keys:      vectors:<task>  hash: done (how many inputs have a vector), totals (JSON), mark, and under the number of
--                            each request's first input, its vectors as JSON; call:<task> (read)
-- Arguments: task, first, done, vectors, totals, ttl_s, and optionally mark (the customer's, for an erasure)
-- Reply:     {}
local key = P .. 'vectors:' .. A.task
if tonumber(redis.call('HGET', key, 'done') or 0) ~= A.first then return end
if redis.call('HEXISTS', P .. 'call:' .. A.task, 'erased') == 1 then return end
if A.mark then redis.call('HSET', key, 'mark', A.mark) end
redis.call('HSET', key, 'done', A.done, 'totals', A.totals, A.first, A.vectors)
redis.call('EXPIRE', key, A.ttl_s)
