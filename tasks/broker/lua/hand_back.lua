-- Return a leased message to the broker. Takes effect once.
-- Keys:      see lib/queue.lua
-- Arguments: lease, and at most one of: delay_us (this message waits), snooze_us (its whole flow waits)
-- Reply:     {}
-- Uses: queue, celery
if redis.call('ZREM', P .. 'queue-leases', A.lease) == 0 then return end
local home, task = queue_home(A.lease), queue_task(A.lease)
if not (A.delay_us and (task or is_stock(home))) then return queue_restore(A.lease, home, A.snooze_us) end
-- A task that was revoked while the worker had it has nothing to wait for.
redis.call('ZADD', P .. 'queue-delayed', NOW_US + (task and celery_is_revoked(task) and 0 or A.delay_us), A.lease)
if task then
  task.state.promised = nil
  task_save(task)
end
