-- Return a leased message to the broker. Takes effect once.
-- Keys:      see lib/queue.lua; call:<task> (see claim.lua)
-- Arguments: lease, and at most one of: delay_us (this message waits), snooze_us (its whole flow waits),
--            flow (it belongs at the back of that one) with task and ttl_s
-- Reply:     {}
-- Uses: queue
if redis.call('ZREM', P .. 'queue-leases', A.lease) == 0 then return end
if A.delay_us then
  redis.call('ZADD', P .. 'queue-delayed', NOW_US + A.delay_us, A.lease)
else
  queue_restore(A.lease, A.flow or (queue_home(A.lease)), A.flow and 'LEFT' or 'RIGHT', A.snooze_us)
end
-- Nothing else shows find_dropped.lua that a stock Celery app's task is on its way.
if A.task and redis.call('EXISTS', P .. 'call:' .. A.task) == 0 then
  redis.call('HSET', P .. 'call:' .. A.task, 'sorted', 1)
  redis.call('EXPIRE', P .. 'call:' .. A.task, A.ttl_s)
end
