-- Store a task's result and tell those who wait for it, unless it has succeeded already or was erased. Safe to repeat.
-- Keys:      the task's Celery result; call:<task> (read; see claim.lua)
-- Arguments: task, key, result (Celery's JSON), ttl_s
-- Reply:     {}
-- Uses: celery
if celery_state(A.key) == 'SUCCESS' or redis.call('HEXISTS', P .. 'call:' .. A.task, 'erased') == 1 then return end
redis.call('SET', A.key, A.result, 'EX', A.ttl_s)
redis.call('PUBLISH', A.key, A.result)
