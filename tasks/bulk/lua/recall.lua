-- Take back the messages of one flow that no worker holds. A repeat finds none.
-- Keys:      queue:<flow>, queue-flows:<rank><group>, queue-depth, queue-groups (see broker/lua/lib/queue.lua)
-- Arguments: flow
-- Reply:     {}
local rank, group = A.flow:match('^(%d)([^\n]*\n[^\n]*)')
local length = redis.call('LLEN', P .. 'queue:' .. A.flow)
if length == 0 then return end
redis.call('UNLINK', P .. 'queue:' .. A.flow)
redis.call('ZREM', P .. 'queue-flows:' .. rank .. group, A.flow)
if redis.call('HINCRBY', P .. 'queue-depth', group, -length) <= 0 then
  redis.call('HDEL', P .. 'queue-depth', group)
  redis.call('ZREM', P .. 'queue-groups', group)
end
