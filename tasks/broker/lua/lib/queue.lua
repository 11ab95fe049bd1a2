-- A Celery queue, kept as one list for each flow so that a backlog cannot hide what is behind it.
-- A flow is "<lane rank><queue>\n<model>\t<endpoint>\n<customer>\n<rest>", and its group is
-- "<queue>\n<model>\t<endpoint>". Where the sender named no endpoint, that part and its tab are left out. A flow that
-- begins with "=" names one of stock Celery's own lists. Two marks can follow a flow's name, and make a flow apart:
--   LARGE  for messages that a worker takes only while it has memory to spare;
--   DIED   once for each worker in a row that died holding the message. These also end that worker's holds, which the
--          tasks in their old flow may be waiting for.
-- Keys: queue:<flow>                       list of messages, oldest at the right
--       queue-flows:<rank><group><class>   sorted set of flows with messages. Below zero is a flow that is new, by its
--                                          arrival; above ASLEEP, the time until which one sleeps; between, its
--                                          customer's virtual time (see turns.lua). `class` is one of CLASSES.
--       queue-rates                        hash: flow -> the virtual time that a byte of its last message came to
--       queue-groups                       sorted set of groups with messages, by the time they were last served
--       queue-depth                        hash: group -> messages
--       queue-out:<lease>                  the message behind a lease, which is "<delivery tag> <flow>"
--       queue-leases, queue-delayed        sorted sets of leases, by the time at which each goes back to its flow
--       queue-bell                         idle workers block on this list, so a push wakes one of them

local DIED, LARGE, MOST_DEATHS = '\1', '\2', 4
local ASLEEP, NEW = 1e15, -2 ^ 52
-- Suspects have been in two workers that died, and go a few at a time. After three, each has a worker to itself.
local CLASSES = {ordinary = '', large = '\nlarge', suspect = '\nsuspect', alone = '\nalone'}

local function queue_wake()
  local key = P .. 'queue-bell'
  if redis.call('LLEN', key) == 0 then
    redis.call('LPUSH', key, 1)
    redis.call('PEXPIRE', key, 5000)
  end
end

local function queue_list(flow)
  return flow:sub(1, 1) == '=' and flow:sub(2) or P .. 'queue:' .. flow
end

-- The sorted set in which the flow takes its turns, and its group. Nothing for a stock list.
local function queue_turns(flow)
  local rank, group = flow:match('^(%d)([^\n]*\n[^\n]*)')
  if not rank then return end
  local large, died = flow:match('(' .. LARGE .. '?)(' .. DIED .. '*)$')
  local class = #died > 2 and 'alone' or #died == 2 and 'suspect' or large == LARGE and 'large' or 'ordinary'
  return P .. 'queue-flows:' .. rank .. group .. CLASSES[class], group
end

-- A flow with each set of marks that it can have.
local function queue_variants(flow)
  local variants = {}
  for deaths = 0, MOST_DEATHS do
    variants[#variants + 1] = flow .. DIED:rep(deaths)
    variants[#variants + 1] = flow .. LARGE .. DIED:rep(deaths)
  end
  return variants
end

-- Record that a message, or `count` of them, joined the flow.
local function queue_grew(flow, snooze_us, count)
  local turns, group = queue_turns(flow)
  if turns then
    if snooze_us then
      redis.call('ZADD', turns, NOW_US + snooze_us, flow)
    else
      redis.call('ZADD', turns, 'NX', NEW + NOW_US, flow)
    end
    if redis.call('HINCRBY', P .. 'queue-depth', group, count or 1) == (count or 1) then
      redis.call('ZADD', P .. 'queue-groups', NOW_US, group)
    end
  end
  if not snooze_us then queue_wake() end
end

-- Record that `count` messages have left the flow, and say whether it has more.
local function queue_shrank(flow, count)
  local turns, group = queue_turns(flow)
  local has_more = redis.call('EXISTS', queue_list(flow)) == 1
  if not has_more then
    redis.call('ZREM', turns, flow)
    redis.call('HDEL', P .. 'queue-rates', flow)
  end
  if count > 0 and redis.call('HINCRBY', P .. 'queue-depth', group, -count) <= 0 then
    redis.call('HDEL', P .. 'queue-depth', group)
    redis.call('ZREM', P .. 'queue-groups', group)
  end
  return has_more
end

-- The flow in which a leased message was first put, and how many workers have died with it since.
local function queue_home(lease)
  local home, died = lease:match('^%S+ (.-)(' .. DIED .. '*)$')
  return home, #died
end

-- Put a leased message in a flow, at the 'RIGHT' (its front) or the 'LEFT'.
local function queue_restore(lease, flow, side, snooze_us)
  if redis.call('LMOVE', P .. 'queue-out:' .. lease, queue_list(flow), 'LEFT', side) then
    queue_grew(flow, snooze_us)
  end
end

-- Restore a bounded batch of the leases in a set whose time has come, and say how many.
local function queue_restore_due(set, has_died)
  local due = redis.call('ZRANGEBYSCORE', P .. set, '-inf', NOW_US, 'LIMIT', 0, 200)
  for i = #due, 1, -1 do
    local home, deaths = queue_home(due[i])
    deaths = has_died and queue_turns(home) and math.min(deaths + 1, MOST_DEATHS) or 0
    redis.call('ZREM', P .. set, due[i])
    queue_restore(due[i], home .. DIED:rep(deaths), 'RIGHT')
  end
  return #due
end
