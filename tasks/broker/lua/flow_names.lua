-- The sorted sets that name the flows with messages. Changes nothing.
-- Keys:      see lib/queue.lua
-- Arguments: none
-- Reply:     {sets (their keys)}
-- Uses: queue
local sets = {}
for _, group in ipairs(redis.call('ZRANGE', P .. 'queue-groups', 0, -1)) do
  for rank = 0, 2 do
    for _, class in pairs(CLASSES) do
      local key = P .. 'queue-flows:' .. rank .. group .. class
      if redis.call('EXISTS', key) == 1 then sets[#sets + 1] = key end
    end
  end
end
return {sets = sets}
