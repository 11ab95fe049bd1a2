-- Take messages and lease them in one step, so that none can vanish in between. Urgent lanes go first; within a
-- lane, groups and then flows take turns. If the reply is lost, the leases lapse and the messages return.
-- Keys:      see lib/queue.lua; pacer-parked (read)
-- Arguments: worker, batch (unique), lease_us, slots, queues {name: true}, stock (Celery's own lists),
--            endpoint (the worker's), is_only_endpoint (so it also takes tasks that name none),
--            group_room {rank and group: n}, flow_room {flow: n}, crowded (how many flows have no room),
--            group_limit and flow_limit (the room of the others)
-- Reply:     {messages = [[lease, message], ...]}
-- Uses: queue, apart
local MAX_BYTES = 8e6
local messages, bytes = {}, 0

local function has_slot()
  return #messages < A.slots and bytes < MAX_BYTES
end

local function take(flow)
  -- The time keeps a repeat of this script from using the same names.
  local lease = string.format('%s-%d-%d ', A.batch, NOW_US % 1e9, #messages) .. flow
  local message = redis.call('LMOVE', queue_list(flow), P .. 'queue-out:' .. lease, 'RIGHT', 'LEFT')
  if not message then return false end
  redis.call('ZADD', P .. 'queue-leases', NOW_US + A.lease_us, lease)
  messages[#messages + 1], bytes = {lease, message}, bytes + #message
  return true
end

-- Serve the group's next flow that has room in this worker.
local function serve(rank, group)
  local room = A.group_room[rank .. group] or A.group_limit
  if room <= 0 then return false end
  local flows = P .. 'queue-flows:' .. rank .. group
  for _, flow in ipairs(redis.call('ZRANGEBYSCORE', flows, '-inf', NOW_US + #messages, 'LIMIT', 0, A.crowded + 1)) do
    local flow_room = A.flow_room[flow] or A.flow_limit
    if flow_room > 0 then
      local took = take(flow)
      if redis.call('EXISTS', queue_list(flow)) == 1 then
        redis.call('ZADD', flows, NOW_US + #messages, flow)
      else
        redis.call('ZREM', flows, flow)
      end
      if took then
        A.group_room[rank .. group], A.flow_room[flow] = room - 1, flow_room - 1
        if flow_room == 1 then A.crowded = A.crowded + 1 end
        if redis.call('HINCRBY', P .. 'queue-depth', group, -1) > 0 then
          redis.call('ZADD', P .. 'queue-groups', NOW_US + #messages, group)
        else
          redis.call('HDEL', P .. 'queue-depth', group)
          redis.call('ZREM', P .. 'queue-groups', group)
        end
      end
      return true
    end
  end
  return false
end

queue_restore_due('queue-delayed', '')

-- Other tasks, and messages from a stock Celery app that are yet to be sorted, get up to half of the slots.
if redis.call('EXISTS', unpack(A.stock)) > 0 then
  for _, list in ipairs(A.stock) do
    while #messages < A.slots / 2 and has_slot() and take('=' .. list) do end
  end
end

local groups, parked = {}, prefix_for('endpoint', A.endpoint) .. 'pacer-parked'
for _, group in ipairs(redis.call('ZRANGE', P .. 'queue-groups', 0, 999)) do
  local queue, model, endpoint = group:match('^([^\n]*)\n([^\t]*)\t?(.*)')
  local is_ours = A.queues[queue] and (endpoint == A.endpoint or endpoint == '' and A.is_only_endpoint)
  if is_ours and tonumber(redis.call('ZSCORE', parked, model) or 0) <= NOW_US then
    groups[#groups + 1] = group
  end
end

for rank = 0, 2 do
  local open = groups
  while #open > 0 and has_slot() do
    local still_open = {}
    for _, group in ipairs(open) do
      if has_slot() and serve(rank, group) then still_open[#still_open + 1] = group end
    end
    open = still_open
  end
end

if #messages > 0 and (#messages >= A.slots / 2 or not has_slot()) then queue_wake(A.worker) end
return {messages = messages}
