-- Which messages of some flows Redis holds, at one instant: queued, recovered, with a worker, or waiting out a retry.
-- Changes nothing.
-- Keys:      see lib/queue.lua
-- Arguments: flows {name: true}, ids (also read every message, for its task id)
-- Reply:     {count, ids}, or {} if the fleet holds more messages than one script should walk
-- Uses: queue, celery
local MOST = 200000
-- A retry is never further off, while other users' countdowns may be many.
local RETRY_US = 120e6
local count, ids = 0, {}

for set, latest in pairs({['queue-leases'] = '+inf', ['queue-delayed'] = NOW_US + RETRY_US}) do
  local leases = redis.call('ZRANGEBYSCORE', P .. set, '-inf', latest, 'LIMIT', 0, MOST)
  if #leases == MOST then return {} end
  for _, lease in ipairs(leases) do
    if A.flows[(queue_home(lease):gsub(LARGE .. '$', ''))] then
      count = count + 1
      local message = A.ids and redis.call('LINDEX', P .. 'queue-out:' .. lease, 0)
      if message then ids[#ids + 1] = celery_task_id(message) end
    end
  end
end
for flow in pairs(A.flows) do
  for _, variant in ipairs(queue_variants(flow)) do
    local list = queue_list(variant)
    count = count + redis.call('LLEN', list)
    if A.ids then
      for _, message in ipairs(redis.call('LRANGE', list, 0, MOST)) do ids[#ids + 1] = celery_task_id(message) end
    end
  end
end
return {count = count, ids = ids}
