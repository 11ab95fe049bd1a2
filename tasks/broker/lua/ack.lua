-- Forget a message whose task is over. Takes effect once.
-- Keys:      see lib/queue.lua
-- Arguments: lease, wake (a worker that now has room for more)
-- Reply:     {}, or {stop} if the lease had ended: the message may then be on its way to another worker
-- Uses: queue
if A.wake then queue_wake(A.wake) end
if redis.call('ZREM', P .. 'queue-leases', A.lease) == 0 then return {stop = true} end
redis.call('DEL', P .. 'queue-out:' .. A.lease)
