-- Return a leased message to the broker. Takes effect once.
-- Keys:      see lib/queue.lua
-- Arguments: lease, wake, and at most one of: delay_us (this message waits), snooze_us (its whole flow waits),
--            flow (it belongs at the back of that one)
-- Reply:     {}
-- Uses: queue
if redis.call('ZREM', P .. 'queue-leases', A.lease) == 0 then return end
if A.delay_us then
  redis.call('ZADD', P .. 'queue-delayed', NOW_US + A.delay_us, A.lease)
else
  queue_restore(A.lease, A.flow or (queue_home(A.lease)), A.flow and 'LEFT' or 'RIGHT', A.snooze_us)
end
if A.wake then queue_wake(A.wake) end
