-- Store a task's result and tell those who wait for it, unless it has succeeded already or was erased. Safe to repeat.
-- Keys:      see lib/task.lua; queue-delayed (see lib/queue.lua)
-- Arguments: task, result (Celery's JSON), ttl_s, is_unwanted (its reader has left, so it counts as read), and
--            optionally mark
-- Reply:     {}
-- Uses: celery
local task, key = task_open(A.task), RESULT_PREFIX .. A.task
if task.is_erased or celery_state(A.task) == 'SUCCESS' then return end
local before = task.state.kept and redis.call('STRLEN', key) or 0
redis.call('SET', key, A.result, 'EX', A.ttl_s)
task_keep(task, memory_taken(#A.result) + (before == 0 and RESULT_OVERHEAD or -memory_taken(before)), A.ttl_s, A.mark)
-- An earlier result under this id may have been read. This one has not.
task.state.read = A.is_unwanted or nil
task_save(task)
if not task.state.expected then memory_account(task.state.mark, true).last = task.state.kept end
if task.state.chord then
  redis.call('INCRBY', P .. 'chord-bytes:' .. task.state.chord, #A.result - before)
  redis.call('EXPIRE', P .. 'chord-bytes:' .. task.state.chord, 3600)
end
-- A revoked task's countdown or retry falls due now, so that a worker ends its message and tells its links.
if task.state.lease and celery_state_in(A.result) == 'REVOKED' then
  redis.call('ZADD', P .. 'queue-delayed', 'XX', 'LT', NOW_US, task.state.lease)
end
redis.call('PUBLISH', key, A.result)
