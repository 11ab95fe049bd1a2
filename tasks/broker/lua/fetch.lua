-- Take messages and lease them in one step, so that none can vanish in between. Urgent lanes go first; within a lane,
-- groups take turns, and flows go by virtual time. If the reply is lost, the leases lapse and the messages return.
-- Keys:      see lib/queue.lua; pacer-parked (read); pacer-turns (see turns.lua);
--            queue-isolator (the worker that runs suspects alone)
-- Arguments: worker, batch (unique), lease_us, queues {name: true}, models {name: the quotas that could serve it},
--            stock (Celery's own lists), endpoint, is_only_endpoint (so it also takes tasks that name none),
--            and the fields of Room in capacity.py
-- Reply:     {messages = [[lease, message], ...], has_more (another fetch is worth making at once)}
-- Uses: queue, apart, turns, order
local MAX_BYTES = 8e6
local FRESH_US = 2e6
local messages, bytes = {}, 0

local function has_slot(slots)
  return #messages < math.min(slots, A.slots) and bytes < MAX_BYTES
end

-- Gives the size of the flow's next message, if it has one.
local function take(flow)
  -- The time keeps a repeat of this script from using the same names.
  local lease = string.format('%s-%d-%d ', A.batch, NOW_US % 1e9, #messages) .. flow
  local message = redis.call('LMOVE', queue_list(flow), P .. 'queue-out:' .. lease, 'RIGHT', 'LEFT')
  if not message then return end
  redis.call('ZADD', P .. 'queue-leases', NOW_US + A.lease_us, lease)
  messages[#messages + 1], bytes = {lease, message}, bytes + #message
  return #message
end

-- Here `lane` is one group's part of a lane: {rank, group, turns, room, heads}. A head is a flow near the front of
-- its set: {flow, class, at (its score), room, taken}.
local function add_heads(lane, class, scored)
  for i = 1, #scored, 2 do
    local flow = scored[i]
    if not lane.has[flow] then
      lane.has[flow] = {flow = flow, class = class, at = tonumber(scored[i + 1]), room = A.flow_room[flow], taken = 0}
      lane.heads[#lane.heads + 1] = lane.has[flow]
    end
  end
end

local function open_lane(rank, group, quota)
  local base = P .. 'queue-flows:' .. rank .. group
  local sets = redis.call('EXISTS', base, base .. CLASSES.large, base .. CLASSES.suspect, base .. CLASSES.alone)
  if sets == 0 then return end
  local lane = {rank = rank, group = group, base = base, heads = {}, has = {}}
  lane.turns = turns_key(prefix_for(quota[2]), rank, quota[1])
  lane.room = A.group_room[rank .. group] or A.group_limit
  lane.times, lane.now = {}, tonumber(redis.call('ZSCORE', lane.turns, '')) or 0
  place_new_flows(lane)
  scatter_stale_flows(lane)
  for class, suffix in pairs(CLASSES) do
    if redis.call('EXISTS', base .. suffix) == 1 then
      for _, flow in ipairs(redis.call('ZRANGEBYSCORE', base .. suffix, ASLEEP, NOW_US, 'LIMIT', 0, 200)) do
        redis.call('ZADD', base .. suffix, NEW + NOW_US, flow)
      end
      add_heads(lane, class,
        redis.call('ZRANGEBYSCORE', base .. suffix, '-inf', ASLEEP, 'WITHSCORES', 'LIMIT', 0, A.crowded + A.slots))
    end
  end
  return lane
end

local function may_take(lane, head)
  if (head.room or 1) <= 0 or head.class == 'alone' then return false end
  if head.class == 'suspect' and A.suspect_slots <= 0 then return false end
  if head.class ~= 'ordinary' and bytes >= A.lane_bytes[lane.rank + 1] then return false end
  -- A new flow need not wait for the others' tasks to leave this worker.
  return lane.room > 0 or head.at < 0 and not head.room and lane.room > -A.group_limit
end

local function serve(lane, head)
  local size = take(head.flow)
  if not size then
    head.room, head.is_empty = 0, true
    return
  end
  head.at = math.max(head.at < 0 and lane.now or 0, due_at(lane, head))
  -- A guess, until the worker has sized the call and runs rescore.lua.
  head.rate = head.rate or tonumber(redis.call('HGET', P .. 'queue-rates', head.flow)) or USUAL_RATE
  head.at, head.taken = head.at + size * head.rate, head.taken + 1
  lane.times[head.customer] = head.at
  head.room, lane.room = head.room and head.room - 1, lane.room - 1
  if head.class == 'suspect' then A.suspect_slots = A.suspect_slots - 1 end
end

local function serve_next(lane)
  local best, best_at = nil, math.huge
  for _, head in ipairs(lane.heads) do
    local at = head.at <= best_at and due_at(lane, head) or math.huge
    -- One customer's flows are due together, and the one that was served longest ago goes first.
    local is_sooner = at < best_at or best and at == best_at and head.at < best.at
    if is_sooner and may_take(lane, head) then best, best_at = head, at end
  end
  if best then serve(lane, best) end
  return best
end

-- The slots that are kept back go to flows whose calls end quickly, and to one that has only just arrived.
local function serve_from_spare(lane)
  local slots = A.spare_slots[lane.rank + 1]
  for flow, room in pairs(A.quick_flows) do
    local at = tonumber(redis.call('ZSCORE', lane.base, flow))
    if at and at < ASLEEP then add_heads(lane, 'ordinary', {flow, at}) end
    for _ = 1, room do
      if lane.has[flow] and has_slot(slots) and may_take(lane, lane.has[flow]) then serve(lane, lane.has[flow]) end
    end
  end
  if not (A.running_flows and has_slot(slots)) then return end
  local fresh = redis.call('ZREVRANGEBYSCORE', lane.base, '(0', NEW + NOW_US - FRESH_US, 'WITHSCORES', 'LIMIT', 0, 50)
  add_heads(lane, 'ordinary', fresh)
  for i = 1, #fresh, 2 do
    local head = lane.has[fresh[i]]
    if not A.running_flows[head.flow] and head.taken == 0 and may_take(lane, head) then
      A.running_flows = nil
      return serve(lane, head)
    end
  end
end

local function serve_rank(lanes, rank)
  local open = lanes
  while #open > 0 and has_slot(A.lane_slots[rank + 1]) do
    local still_open = {}
    for _, lane in ipairs(open) do
      if has_slot(A.lane_slots[rank + 1]) and serve_next(lane) then still_open[#still_open + 1] = lane end
    end
    open = still_open
  end
  if #messages >= A.lane_slots[rank + 1] then
    for _, lane in ipairs(lanes) do serve_from_spare(lane) end
  end
end

-- One worker at a time lets its other tasks end, and then takes such a suspect. Gives true if that is this one.
local function isolate(lanes)
  for _, lane in ipairs(lanes) do
    for _, head in ipairs(lane.heads) do
      if head.class == 'alone' and not A.is_probe then
        local key = P .. 'queue-isolator:' .. lane.group
        if (redis.call('GET', key) or A.worker) == A.worker then
          redis.call('SET', key, A.worker, 'PX', 2000)
          if A.is_idle then serve(lane, head) end
          return true
        end
      end
    end
  end
end

local function any_sends(quotas)
  for _, quota in ipairs(quotas) do
    local parked_until = redis.call('ZSCORE', prefix_for(quota[2]) .. 'pacer-parked', quota[1])
    if tonumber(parked_until or 0) <= NOW_US then return true end
  end
end

queue_restore_due('queue-delayed')

local by_rank, lanes = {[0] = {}, {}, {}}, {}
for _, group in ipairs(redis.call('ZRANGE', P .. 'queue-groups', 0, 999)) do
  local queue, model, endpoint = group:match('^([^\n]*)\n([^\t]*)\t?(.*)')
  local is_our_endpoint = endpoint == A.endpoint or endpoint == '' and A.is_only_endpoint
  local is_ours = A.queues[queue] and A.models[model] and is_our_endpoint
  if is_ours and any_sends(A.models[model]) then
    for rank = 0, 2 do
      local lane = open_lane(rank, group, A.models[model][1])
      lanes[#lanes + 1], by_rank[rank][#by_rank[rank] + 1] = lane, lane
    end
  end
end

if not isolate(lanes) then
  -- Other tasks, and messages from a stock Celery app that are yet to be sorted, get up to half of the slots.
  if not A.is_probe and redis.call('EXISTS', unpack(A.stock)) > 0 then
    for _, list in ipairs(A.stock) do
      while has_slot(A.slots / 2) do
        if not take('=' .. list) then break end
      end
    end
  end
  for _, rank in ipairs(A.least_urgent_first and {2, 1, 0} or {0, 1, 2}) do serve_rank(by_rank[rank], rank) end
end

for _, lane in ipairs(lanes) do
  for _, head in ipairs(lane.heads) do
    if (head.taken > 0 or head.is_empty) and queue_shrank(head.flow, head.taken) then
      redis.call('ZADD', (queue_turns(head.flow)), head.at, head.flow)
    end
    lane.is_served = lane.is_served or head.taken > 0
  end
  if lane.is_served then redis.call('ZADD', P .. 'queue-groups', 'XX', NOW_US, lane.group) end
end

return {messages = messages, has_more = #messages > 0 and (#messages >= A.slots / 2 or bytes >= MAX_BYTES)}
