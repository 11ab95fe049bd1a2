-- A Celery queue, kept as one list for each flow so that a backlog cannot hide what is behind it.
-- A flow is "<lane rank><queue>\n<model>\t<endpoint>\n<whose>", and its group is "<queue>\n<model>\t<endpoint>".
-- Where the sender named no endpoint, that part and its tab are left out.
-- A flow that begins with "=" names one of stock Celery's own lists. One that ends in RECOVERED has a dead worker's
-- tasks. They go apart because they end that worker's holds, which the tasks in their old flow may be waiting for.
-- Keys: queue:<flow>                 list of messages, oldest at the right
--       queue-flows:<rank><group>    sorted set of flows with messages, by the time of their next turn
--       queue-groups                 sorted set of groups with messages, by the time they were last served
--       queue-depth                  hash: group -> messages
--       queue-out:<lease>            the message behind a lease, which is "<delivery tag> <flow>"
--       queue-leases, queue-delayed  sorted sets of leases, by the time at which each goes back to its flow
--       queue-bell[:<worker>]        idle workers block on these lists, so a push wakes any worker, or one

local RECOVERED = '\1'

local function queue_wake(worker)
  local key = P .. (worker and 'queue-bell:' .. worker or 'queue-bell')
  if redis.call('LLEN', key) == 0 then
    redis.call('LPUSH', key, 1)
    redis.call('PEXPIRE', key, 5000)
  end
end

local function queue_list(flow)
  return flow:sub(1, 1) == '=' and flow:sub(2) or P .. 'queue:' .. flow
end

-- Record that a message, or `count` of them, joined the flow.
local function queue_grew(flow, snooze_us, count)
  local rank, group = flow:match('^(%d)([^\n]*\n[^\n]*)')
  if rank then
    local flows = P .. 'queue-flows:' .. rank .. group
    if snooze_us then
      redis.call('ZADD', flows, NOW_US + snooze_us, flow)
    else
      redis.call('ZADD', flows, 'NX', NOW_US, flow)
    end
    if redis.call('HINCRBY', P .. 'queue-depth', group, count or 1) == (count or 1) then
      redis.call('ZADD', P .. 'queue-groups', NOW_US, group)
    end
  end
  if not snooze_us then queue_wake() end
end

-- Record that `count` messages have left the flow.
local function queue_shrank(flow, count)
  local rank, group = flow:match('^(%d)([^\n]*\n[^\n]*)')
  if redis.call('EXISTS', queue_list(flow)) == 0 then redis.call('ZREM', P .. 'queue-flows:' .. rank .. group, flow) end
  if count > 0 and redis.call('HINCRBY', P .. 'queue-depth', group, -count) <= 0 then
    redis.call('HDEL', P .. 'queue-depth', group)
    redis.call('ZREM', P .. 'queue-groups', group)
  end
end

-- The flow in which a leased message was first put.
local function queue_home(lease)
  return (lease:match('^%S+ (.*)'):gsub(RECOVERED .. '$', ''))
end

-- Put a leased message in a flow, at the 'RIGHT' (its front) or the 'LEFT'.
local function queue_restore(lease, flow, side, snooze_us)
  if redis.call('LMOVE', P .. 'queue-out:' .. lease, queue_list(flow), 'LEFT', side) then
    queue_grew(flow, snooze_us)
  end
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
