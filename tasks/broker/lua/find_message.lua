-- Look for a task's message in a bounded part of some flows or leases. Changes nothing.
-- Keys:      see lib/queue.lua; task-request:<task> (see put.lua)
-- Arguments: task, and either leases, or flows with skip (how many at the front of each have been read already)
-- Reply:     {name (of the lease or flow), ahead, length, lease_us or delay_us} if it is found.
--            Else {done (how many of the names were looked at), read (messages), longer (flows that have more)}
-- Uses: queue, celery, lease_times
local SPAN, MOST_READ, MOST_BYTES = 200, 2000, 8e6
local read, bytes, longer = 0, 0, {}

local function id_of(message)
  local is_readable, id = pcall(celery_task_id, message)
  return is_readable and id or ''
end

-- Gives how many are ahead of the task, if it is among those that follow the first `skip`.
local function search(list, skip)
  for ahead = skip, skip + SPAN - 1 do
    local message = redis.call('LINDEX', list, -1 - ahead)
    if not message then return end
    read, bytes = read + 1, bytes + #message
    if id_of(message) == A.task then return ahead end
    -- A flow of very large messages is read only in part.
    if bytes > 10 * MOST_BYTES then return end
  end
end

-- Every task-request key is made with the same expiry, so a flow is in the order of its tasks' keys' expiries.
local function bisect(list, length, own_ms)
  local low, high = 0, length
  while low < high do
    local middle = math.floor((low + high) / 2)
    local ms = redis.call('PTTL', P .. 'task-request:' .. id_of(redis.call('LINDEX', list, -1 - middle)))
    if ms < own_ms then low = middle + 1 else high = middle end
    read = read + 1
  end
  return search(list, math.max(low - SPAN / 4, 0))
end

local own_ms = redis.call('PTTL', P .. 'task-request:' .. A.task)
local names, skip = A.leases or A.flows, A.skip or 0
for i, name in ipairs(names) do
  local list = A.leases and P .. 'queue-out:' .. name or queue_list(name)
  local length = redis.call('LLEN', list)
  local ahead = skip == 0 and length > SPAN and own_ms > 0 and bisect(list, length, own_ms) or search(list, skip)
  if ahead then return with_lease_times({name = name, ahead = ahead, length = length}, A.leases and name) end
  if length > skip + SPAN then longer[#longer + 1] = name end
  if read > MOST_READ or bytes > MOST_BYTES then return {done = i, read = read, longer = longer} end
end
return {done = #names, read = read, longer = longer}
