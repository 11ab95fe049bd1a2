-- Add a message to its flow. Takes effect once.
-- Keys:      see lib/queue.lua; queue-put:<publication>, kept for as long as a sender may retry
-- Arguments: flow, message, publication
-- Reply:     {}
-- Uses: queue
if not redis.call('SET', P .. 'queue-put:' .. A.publication, 1, 'NX', 'EX', 120) then return end
redis.call('LPUSH', queue_list(A.flow), A.message)
queue_grew(A.flow)
