-- About how many calls a quota must serve before a flow is empty. Changes nothing.
-- Keys:      see lib/queue.lua
-- Arguments: flow
-- Reply:     {calls}
-- Uses: queue
local turns, group = queue_turns(A.flow)
-- Each flow of its lane gets a turn for each of its own, for as long as that flow has messages.
local shared = redis.call('LLEN', queue_list(A.flow)) * math.max(redis.call('ZCARD', turns), 1)
return {calls = math.min(shared, tonumber(redis.call('HGET', P .. 'queue-depth', group) or 0))}
