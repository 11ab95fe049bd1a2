-- Keeping a lane's flows in the order of their customers' virtual times. `lane` and `head` are as in fetch.lua.
-- Uses: queue, turns

-- Until a flow's rate is known: base64 and JSON make about seven bytes of a token.
local USUAL_RATE = 0.15
local CROWD = 16
-- How many of a customer's flows may stay ahead of that customer's own time, and how many come due for each call.
local FLOWS_AHEAD, FLOWS_A_CALL = 16, 8

local function customer_of(flow)
  return flow:match('^[^\n]*\n[^\n]*\n([^\n]*)')
end

-- A new flow goes first. If a crowd of them did, those with large calls would take the quota together, round after
-- round. So each starts some part of one call further back. Nor may a busy customer keep passing others with new flows,
-- as they could with one for each of their members.
local function place_new_flows(lane)
  local new = redis.call('ZCOUNT', lane.base, '-inf', '(0')
  if new == 0 or new <= CROWD and lane.room > 0 then return end
  local turns = lane.turns
  local now = tonumber(redis.call('ZSCORE', turns, '')) or 0
  for _, flow in ipairs(redis.call('ZRANGEBYSCORE', lane.base, '-inf', '(0', 'LIMIT', 0, 1000)) do
    local at = turns_next(turns, customer_of(flow))
    if at > now then
      redis.call('ZADD', lane.base, at, flow)
    elseif new > CROWD then
      local part = tonumber(redis.sha1hex(flow):sub(1, 4), 16) / 2 ^ 16
      at = at + part * #(redis.call('LINDEX', queue_list(flow), -1) or '') * USUAL_RATE
      redis.call('ZADD', turns, at, 'c' .. customer_of(flow))
      redis.call('ZADD', lane.base, at, flow)
    end
  end
end

-- When a customer's next call would go. Their flows' scores can be earlier, since each moves only when it is served.
local function customer_time(lane, customer)
  lane.times[customer] = lane.times[customer] or tonumber(redis.call('ZSCORE', lane.turns, 'c' .. customer)) or 0
  return lane.times[customer]
end

-- Thousands of such flows, one for each member, would hide every other customer's. So all but a few are scattered
-- over the time to come, densely enough that their customer never lacks one.
local function scatter_stale_flows(lane)
  local flows = redis.call('ZCARD', lane.base)
  if flows <= 2 * FLOWS_AHEAD then return end
  local scored = redis.call('ZRANGEBYSCORE', lane.base, 0, ASLEEP, 'WITHSCORES', 'LIMIT', 0, 1000)
  local seen, spans = {}, {}
  for i = 1, #scored, 2 do
    local flow, customer = scored[i], customer_of(scored[i])
    seen[customer] = (seen[customer] or 0) + 1
    if seen[customer] > FLOWS_AHEAD and tonumber(scored[i + 1]) <= customer_time(lane, customer) then
      spans[customer] = spans[customer]
        or #(redis.call('LINDEX', queue_list(flow), -1) or '') * USUAL_RATE * flows / FLOWS_A_CALL
      local part = tonumber(redis.sha1hex(flow .. NOW_US):sub(1, 4), 16) / 2 ^ 16
      redis.call('ZADD', lane.base, customer_time(lane, customer) + part * spans[customer], flow)
    end
  end
end

-- A new flow goes first, unless its customer is ahead of the lane.
local function due_at(lane, head)
  head.customer = head.customer or customer_of(head.flow)
  local time = customer_time(lane, head.customer)
  return head.at < 0 and time <= lane.now and head.at or math.max(head.at, time)
end
