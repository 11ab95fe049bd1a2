-- Keep the vectors of one request, in the script that charges it. Takes effect once.
-- Keys:      vectors:<task>  hash: done (how many inputs have a vector), totals (JSON), and under the number of each
--                            request's first input, its vectors as JSON; mark (its customer's)
--            call:<task>     (read)
-- Arguments: task, first, done, vectors, totals, ttl_s, mark (if it has a customer)
-- Reply:     {}
if redis.call('HEXISTS', P .. 'call:' .. A.task, 'erased') == 1 then return end
local key = P .. 'vectors:' .. A.task
if tonumber(redis.call('HGET', key, 'done') or 0) ~= A.first then return end
redis.call('HSET', key, 'done', A.done, 'totals', A.totals, A.first, A.vectors, 'mark', A.mark or '')
redis.call('EXPIRE', key, A.ttl_s)
