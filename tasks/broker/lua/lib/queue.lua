-- A Celery queue, kept as one list for each flow so that a backlog cannot hide what is behind it.
-- A flow is "<lane rank><queue>\n<model>\n<whose>", and its group is "<queue>\n<model>".
-- A flow that begins with "=" names one of Celery's plain lists. One that ends in RECOVERED has a dead worker's tasks,
-- which must not wait behind a task that is blocked by the very holds that they would end.
-- Keys: queue:<flow>                 list of messages, oldest at the right
--       queue-flows:<rank><group>    sorted set of flows with messages, by the time of their next turn
--       queue-groups                 sorted set of groups with messages, by the time they were last served
--       queue-depth                  hash: group -> messages
--       queue-out:<lease>            the message behind a lease, which is "<delivery tag> <flow>"
--       queue-leases, queue-delayed  sorted sets of leases, by the time at which each goes back to its flow
--       queue-bell[:<worker>]        rung to wake any worker, or one

local RECOVERED = '\1'

local function queue_ring(worker)
  local key = P .. (worker and 'queue-bell:' .. worker or 'queue-bell')
  if redis.call('LLEN', key) == 0 then
    redis.call('LPUSH', key, 1)
    redis.call('PEXPIRE', key, 5000)
  end
end

local function queue_list(flow)
  return flow:sub(1, 1) == '=' and flow:sub(2) or P .. 'queue:' .. flow
end

-- Record that a message has joined the flow.
local function queue_grew(flow, snooze_us)
  local rank, group = flow:match('^(%d)([^\n]*\n[^\n]*)')
  if rank then
    local flows = P .. 'queue-flows:' .. rank .. group
    if snooze_us then
      redis.call('ZADD', flows, NOW_US + snooze_us, flow)
    else
      redis.call('ZADD', flows, 'NX', NOW_US, flow)
    end
    if redis.call('HINCRBY', P .. 'queue-depth', group, 1) == 1 then
      redis.call('ZADD', P .. 'queue-groups', NOW_US, group)
    end
  end
  if not snooze_us then queue_ring() end
end

-- The flow in which a leased message was first put.
local function queue_home(lease)
  return (lease:match('^%S+ (.*)'):gsub(RECOVERED .. '$', ''))
end

-- Put a leased message in a flow, at the 'RIGHT' (its front) or the 'LEFT'.
local function queue_restore(lease, flow, side, snooze_us)
  if redis.call('LMOVE', P .. 'queue-out:' .. lease, queue_list(flow), 'LEFT', side) then queue_grew(flow, snooze_us) end
end

-- Restore a bounded batch of the leases in a set whose time has come, and say how many.
local function queue_restore_due(set, suffix)
  local due = redis.call('ZRANGEBYSCORE', P .. set, '-inf', NOW_US, 'LIMIT', 0, 200)
  for i = #due, 1, -1 do
    local home = queue_home(due[i])
    redis.call('ZREM', P .. set, due[i])
    queue_restore(due[i], home:sub(1, 1) == '=' and home or home .. suffix, 'RIGHT')
  end
  return #due
end
