-- Store a task's result and tell those who wait for it, unless it has succeeded already or was erased. Safe to repeat.
-- Keys:      the task's Celery result; call:<task> (read; see claim.lua); see lib/results.lua
-- Arguments: task, key, result (Celery's JSON), ttl_s, is_unwanted (its reader has left, so it counts as read)
-- Reply:     {}
-- Uses: celery, results
if celery_state(A.key) == 'SUCCESS' or redis.call('HEXISTS', P .. 'call:' .. A.task, 'erased') == 1 then return end
-- An earlier result under this id may have been read. This one has not.
result_unlist(A.key, A.task)
redis.call('SET', A.key, A.result, 'EX', A.ttl_s)
if A.is_unwanted then redis.call('INCRBY', RESULTS_BYTES, result_list(A.key, A.task, 0)) end
redis.call('PUBLISH', A.key, A.result)
