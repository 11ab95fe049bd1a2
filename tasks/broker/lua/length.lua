-- How many of a flow's messages wait for a worker, recovered ones too. Changes nothing.
-- Keys:      see lib/queue.lua
-- Arguments: flow
-- Reply:     {length}
-- Uses: queue
return {length = redis.call('LLEN', queue_list(A.flow)) + redis.call('LLEN', queue_list(A.flow .. RECOVERED))}
