-- Drop some messages, and erase their tasks. Safe to repeat.
-- Keys:      see lib/queue.lua and lib/erase.lua
-- Arguments: those of lib/erase.lua, and one of: flow (a bounded batch of its messages goes), leases,
--            list with message and task (one of stock Celery's own lists)
-- Reply:     {count}
-- Uses: queue, celery, erase
local count, bytes = 0, 0
if A.flow then
  while count < 500 and bytes < 8e6 do
    local message = redis.call('RPOP', queue_list(A.flow))
    if not message then break end
    erase_task(celery_task_id(message), A)
    count, bytes = count + 1, bytes + #message
  end
  queue_shrank(A.flow, count)
elseif A.leases then
  for _, lease in ipairs(A.leases) do
    local message = redis.call('RPOP', P .. 'queue-out:' .. lease)
    if message then erase_task(celery_task_id(message), A) end
    count = count + redis.call('ZREM', P .. 'queue-leases', lease) + redis.call('ZREM', P .. 'queue-delayed', lease)
  end
else
  count = redis.call('LREM', A.list, 1, A.message)
  erase_task(A.task, A)
end
return {count = count}
