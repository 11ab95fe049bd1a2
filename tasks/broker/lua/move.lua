-- Give a bounded batch of one endpoint's waiting tasks to another. Repeat until `more` is false.
-- Keys:      see lib/queue.lua
-- Arguments: from (empty for tasks that name no endpoint), to, cursor (through the delayed messages; "0" at first)
-- Reply:     {moved, cursor, more}
-- Uses: queue
local BATCH = 1000
local moved = 0

-- The same flow at the other endpoint, if this one is to be moved.
local function moved_flow(flow)
  local start, endpoint, whose = flow:match('^(%d[^\n]*\n[^\t\n]*)\t?([^\n]*)(\n.*)')
  return endpoint == A.from and start .. '\t' .. A.to .. whose
end

local function move_flows(flows)
  for _, flow in ipairs(redis.call('ZRANGE', flows, 0, BATCH - 1)) do
    local target, count = moved_flow(flow), 0
    while moved < BATCH and redis.call('LMOVE', queue_list(flow), queue_list(target), 'RIGHT', 'LEFT') do
      moved, count = moved + 1, count + 1
    end
    queue_shrank(flow, count)
    if count > 0 then queue_grew(target, nil, count) end
  end
end

for _, group in ipairs(redis.call('ZRANGE', P .. 'queue-groups', 0, -1)) do
  if moved < BATCH and group:match('^[^\n]*\n[^\t]*\t?(.*)') == A.from then
    for rank = 0, 2 do
      for _, class in pairs(CLASSES) do move_flows(P .. 'queue-flows:' .. rank .. group .. class) end
    end
  end
end

local scan = redis.call('ZSCAN', P .. 'queue-delayed', A.cursor, 'COUNT', 200)
for i = 1, #scan[2], 2 do
  local lease = scan[2][i]
  local tag, flow = lease:match('^(%S+ )(.*)')
  local target = moved_flow(flow)
  if target and redis.call('ZREM', P .. 'queue-delayed', lease) == 1 then
    redis.call('LMOVE', P .. 'queue-out:' .. lease, P .. 'queue-out:' .. tag .. target, 'LEFT', 'LEFT')
    redis.call('ZADD', P .. 'queue-delayed', scan[2][i + 1], tag .. target)
    moved = moved + 1
  end
end
return {moved = moved, cursor = scan[1], more = moved >= BATCH or scan[1] ~= '0'}
