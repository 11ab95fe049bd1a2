-- Add a message to its flow. A repeat adds a second copy, which tasks/lua/claim.lua makes harmless.
-- Keys:      see lib/queue.lua
-- Arguments: flow, message
-- Reply:     {}
-- Uses: queue
redis.call('LPUSH', queue_list(A.flow), A.message)
queue_grew(A.flow)
