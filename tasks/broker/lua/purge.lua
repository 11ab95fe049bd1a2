-- Drop a bounded batch of one queue's flows, and of its delayed messages. Repeat until `more` is false.
-- Keys:      see lib/queue.lua
-- Arguments: queue, cursor (through the delayed messages; "0" at first)
-- Reply:     {dropped, cursor, more}
-- Uses: drop
local dropped, more = 0, false
for _, group in ipairs(redis.call('ZRANGE', P .. 'queue-groups', 0, -1)) do
  if group:match('^[^\n]*') == A.queue then
    for rank = 0, 2 do
      for _, class in pairs(CLASSES) do
        for _, flow in ipairs(redis.call('ZRANGE', P .. 'queue-flows:' .. rank .. group .. class, 0, 199)) do
          dropped, more = dropped + queue_drop(flow), true
        end
      end
    end
  end
end
local scan = redis.call('ZSCAN', P .. 'queue-delayed', A.cursor, 'COUNT', 200)
for i = 1, #scan[2], 2 do
  local lease = scan[2][i]
  if lease:match('^%S+ .([^\n\6]*)') == A.queue then
    redis.call('ZREM', P .. 'queue-delayed', lease)
    dropped = dropped + redis.call('DEL', P .. 'queue-out:' .. lease)
  end
end
return {dropped = dropped, cursor = scan[1], more = more or scan[1] ~= '0'}
