-- Wake a worker that has room for more.
-- Keys:      see lib/queue.lua
-- Arguments: worker
-- Reply:     {}
-- Uses: queue
queue_wake(A.worker)
