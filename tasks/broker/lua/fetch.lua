-- Take messages and lease them in one step, so that none can vanish in between. Urgent lanes go first, and in a lane
-- groups take turns. A group picks a customer by virtual time, and then the flow of theirs that has waited longest.
-- If the reply is lost, the leases lapse and the messages return.
-- Keys:      see lib/queue.lua; pacer-parked (read); pacer-turns (see turns.lua);
--            queue-isolator (the worker that runs suspects alone)
-- Arguments: worker, batch (unique), lease_us, queues {name: true}, models {name: the quotas that could serve it},
--            stock (Celery's own lists), endpoint, is_only_endpoint (so it also takes tasks that name none),
--            and the fields of Room in capacity.py
-- Reply:     {messages = [{lease, text, size (with its answer's), and optionally task, wait_us (what is left of its
--            max_wait), is_revoked and chord_limit (the bytes that its chord's answers have reached)}, ...],
--            has_more (another fetch is worth making at once)}
-- Uses: queue, apart, turns, order, celery
local MAX_BYTES, MOST_PASSED_OVER = 8e6, 200
local FRESH_US, HELD_BACK_US = 2e6, 250e3
-- Set aside for an answer until its customer has had one.
local USUAL_ANSWER = 2000
local messages, bytes, passed_over = {}, 0, 0

local function has_slot(slots)
  return #messages < math.min(slots, A.slots) and bytes < MAX_BYTES and passed_over < MOST_PASSED_OVER
end

-- Leases what is at the front of a flow's list, and gives that with the lease.
local function lease_front(flow)
  -- The time keeps a repeat of this script from using the same names.
  local lease = string.format('%s-%d-%d ', A.batch, NOW_US % 1e9, #messages) .. flow
  local front = redis.call('LMOVE', queue_list(flow), P .. 'queue-out:' .. lease, 'RIGHT', 'LEFT')
  if front then redis.call('ZADD', P .. 'queue-leases', NOW_US + A.lease_us, lease) end
  return front, lease
end

local function deliver(message)
  messages[#messages + 1], bytes = message, bytes + message.size
  return message.size
end

-- Here a flow is {name, tail, room, taken}. Gives the size of its next message, if there is one that may go.
local function take(place, flow)
  flow.is_tried = true
  local entry = redis.call('LINDEX', queue_list(flow.name), -1)
  if not entry then
    flow.room = 0
    return
  end
  local task, field = task_of(entry)
  local state = task.state
  if redis.call('HEXISTS', task.key, field) == 0 then
    redis.call('RPOP', queue_list(flow.name))
    flow.taken, passed_over = flow.taken + 1, passed_over + 1
    return
  end
  local own = state.kept or 0
  local answer = math.max((state.expected or memory_account(state.mark).last or USUAL_ANSWER) - own, 0)
  -- Nobody can read a chord's answers until it is complete, so it must go on or fail. They will all be in one message.
  local so_far = chord_has_begun(state.chord) and tonumber(redis.call('GET', P .. 'chord-bytes:' .. state.chord) or 0)
  local most = LARGEST_MESSAGE * (memory_account().limit or math.huge)
  local chord_limit = so_far and so_far + answer > most and most or nil
  if chord_limit then answer = 0 end
  if answer > 0 and not memory_has_room_to_answer(state.mark, place.rank, answer, own, so_far) then
    -- Many who are held back must not keep the front of the line to themselves.
    local sleepers = redis.call('ZCOUNT', place.line, ASLEEP, '+inf')
    flow.room, flow.wakes_us, passed_over = 0, NOW_US + math.floor(HELD_BACK_US * (1 + sleepers / 64)), passed_over + 1
    memory_note_over('held', place.customer)
    return
  end
  local _, lease = lease_front(flow.name)
  state.lease, state.promised, flow.taken = lease, answer, flow.taken + 1
  task_save(task)
  local text, wait_us = redis.call('HGET', task.key, field), state.until_us and state.until_us - NOW_US
  return deliver({
    lease = lease, text = text, size = #text + (state.weight or 0), task = task.id, wait_us = wait_us,
    chord_limit = chord_limit, is_revoked = celery_is_revoked(task),
  })
end

-- Here `lane` is one group's part of a lane: {rank, group, turns, room, heads}. A head is a customer near the front
-- of one of its lines: {place, at (their score), flows}.
local function head_of(lane, class, customer, at)
  local name = class .. '\n' .. customer
  if not lane.has[name] then
    lane.has[name] = {place = queue_place(lane.rank, lane.group, class, customer), at = tonumber(at)}
    lane.heads[#lane.heads + 1] = lane.has[name]
  end
  return lane.has[name]
end

local function flows_of(head)
  if not head.flows then
    head.flows = {}
    local tails = redis.call('ZRANGEBYSCORE', head.place.own, '-inf', NOW_US, 'LIMIT', 0, A.crowded + A.slots)
    for i, tail in ipairs(tails) do
      local name = head.place.start .. tail
      head.flows[i] = {name = name, tail = tail, room = A.flow_room[name], taken = 0}
    end
  end
  return head.flows
end

local function open_lane(rank, group, quota)
  local line = queue_place(rank, group, 'ordinary', '').line
  if redis.call('EXISTS', line, line .. CLASSES.large, line .. CLASSES.suspect, line .. CLASSES.alone) == 0 then
    return
  end
  local lane = {rank = rank, group = group, line = line, heads = {}, has = {}}
  lane.turns = turns_key(prefix_for(quota[2]), rank, quota[1])
  lane.room = A.group_room[rank .. group] or A.group_limit
  lane.times, lane.now = {}, tonumber(redis.call('ZSCORE', lane.turns, '')) or 0
  spread_crowd(lane, line)
  for class, suffix in pairs(CLASSES) do
    if redis.call('EXISTS', line .. suffix) == 1 then
      for _, customer in ipairs(redis.call('ZRANGEBYSCORE', line .. suffix, ASLEEP, NOW_US, 'LIMIT', 0, 200)) do
        redis.call('ZADD', line .. suffix, NEW + NOW_US, customer)
      end
      local front =
        redis.call('ZRANGEBYSCORE', line .. suffix, '-inf', ASLEEP, 'WITHSCORES', 'LIMIT', 0, A.crowded + A.slots)
      for i = 1, #front, 2 do head_of(lane, class, front[i], front[i + 1]) end
    end
  end
  return lane
end

-- The position of the customer's first flow that the worker has room for, and that is `wanted` if that is given.
local function next_flow(lane, head, wanted)
  local class = head.place.class
  if class == 'alone' or class == 'suspect' and A.suspect_slots <= 0 then return end
  if class ~= 'ordinary' and bytes >= A.lane_bytes[lane.rank + 1] then return end
  -- A new customer need not wait for the others' tasks to leave this worker.
  if lane.room <= (head.at < 0 and -A.group_limit or 0) then return end
  for i, flow in ipairs(flows_of(head)) do
    local has_room = flow.room and flow.room > 0 and lane.room > 0 or not flow.room
    if has_room and (not wanted or wanted(flow)) then return i end
  end
end

local function serve(lane, head, position)
  local flow = table.remove(head.flows, position)
  head.flows[#head.flows + 1] = flow
  local size = take(head.place, flow)
  if not size then return end
  -- A guess, until the worker has sized the call and runs rescore.lua.
  flow.rate = flow.rate or tonumber(redis.call('HGET', P .. 'queue-rates', flow.name)) or USUAL_RATE
  head.at = math.max(head.at < 0 and lane.now or 0, due_at(lane, head)) + size * flow.rate
  lane.times[head.place.customer], lane.is_served = head.at, true
  flow.room, lane.room = flow.room and flow.room - 1, lane.room - 1
  if head.place.class == 'suspect' then A.suspect_slots = A.suspect_slots - 1 end
end

local function serve_next(lane)
  local best, best_at, best_position = nil, math.huge, nil
  for _, head in ipairs(lane.heads) do
    local at = head.at <= best_at and due_at(lane, head) or math.huge
    -- One customer's large and small messages are due together, and those that were served longest ago go first.
    local position = (at < best_at or best and at == best_at and head.at < best.at) and next_flow(lane, head)
    if position then best, best_at, best_position = head, at, position end
  end
  if best then serve(lane, best, best_position) end
  return best
end

-- The slots that are kept back go to flows whose calls end quickly, and to a customer who has only just arrived.
local function serve_from_spare(lane)
  local slots = A.spare_slots[lane.rank + 1]
  for name, room in pairs(A.quick_flows) do
    local place = queue_place_of(name)
    local at = place.line == lane.line and tonumber(redis.call('ZSCORE', lane.line, place.customer))
    for _ = 1, at and at < ASLEEP and room or 0 do
      local head = head_of(lane, 'ordinary', place.customer, at)
      local position = has_slot(slots) and next_flow(lane, head, function(flow) return flow.name == name end)
      if position then serve(lane, head, position) end
    end
  end
  if not (A.running_flows and has_slot(slots)) then return end
  local fresh = redis.call('ZREVRANGEBYSCORE', lane.line, '(0', NEW + NOW_US - FRESH_US, 'WITHSCORES', 'LIMIT', 0, 50)
  for i = 1, #fresh, 2 do
    local head = head_of(lane, 'ordinary', fresh[i], fresh[i + 1])
    local position = head.at < 0 and next_flow(lane, head, function(flow) return not A.running_flows[flow.name] end)
    if position then
      A.running_flows = nil
      return serve(lane, head, position)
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
      if head.place.class == 'alone' and not A.is_probe and flows_of(head)[1] then
        local key = P .. 'queue-isolator:' .. lane.group
        if (redis.call('GET', key) or A.worker) == A.worker then
          redis.call('SET', key, A.worker, 'PX', 2000)
          if A.is_idle then serve(lane, head, 1) end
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
        local text, lease = lease_front('=' .. list)
        if not text then break end
        deliver({lease = lease, text = text, size = #text})
      end
    end
  end
  for _, rank in ipairs(A.least_urgent_first and {2, 1, 0} or {0, 1, 2}) do serve_rank(by_rank[rank], rank) end
end

for _, lane in ipairs(lanes) do
  for _, head in ipairs(lane.heads) do
    for _, flow in ipairs(head.flows or {}) do
      if flow.is_tried and queue_shrank(flow.name, flow.taken) then
        redis.call('ZADD', head.place.own, flow.wakes_us or NOW_US, flow.tail)
      end
      head.is_tried = head.is_tried or flow.is_tried
    end
    if head.is_tried then queue_line_up(head.place, head.at) end
  end
  if lane.is_served then redis.call('ZADD', P .. 'queue-groups', 'XX', NOW_US, lane.group) end
end

local is_full = #messages > 0 and (#messages >= A.slots / 2 or bytes >= MAX_BYTES)
return {messages = messages, has_more = is_full or passed_over >= A.slots / 2}
