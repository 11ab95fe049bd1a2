-- Drop a bounded batch of one queue's messages, and of its delayed ones. Repeat until `more` is false.
-- Keys:      see lib/queue.lua
-- Arguments: queue, cursor (through the delayed messages; "0" at first)
-- Reply:     {dropped, cursor, more}
-- Uses: drop, full
write_though_full()
local flows = queue_flows(function(group) return group:match('^[^\n]*') == A.queue end)
local dropped, scan = queue_drop(flows), redis.call('ZSCAN', P .. 'queue-delayed', A.cursor, 'COUNT', 200)
for i = 1, #scan[2], 2 do
  local lease = scan[2][i]
  if lease:match('^%S+ .([^\n\6]*)') == A.queue and redis.call('ZREM', P .. 'queue-delayed', lease) == 1 then
    local entry = redis.call('RPOP', P .. 'queue-out:' .. lease)
    if entry and not is_stock((queue_home(lease))) then queue_drop_entry(entry) end
    dropped = dropped + 1
  end
end
return {dropped = dropped, cursor = scan[1], more = #flows > 0 or scan[1] ~= '0'}
