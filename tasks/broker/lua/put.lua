-- Add a message to its flow, unless a task id that it will use belongs to another request. Takes effect once.
-- Keys:      see lib/queue.lua; queue-put:<publication>, kept for as long as a sender may retry;
--            task-request:<task>, the fingerprint of a task that has yet to end;
--            call:<task> (see claim.lua) and the task's Celery result (both read)
-- Arguments: flow, message, publication, ttl_s, and ids: a list of {task, request (its fingerprint), result (its key),
--            leftovers (keys that an earlier use of the id may have left)}
-- Reply:     {} or {taken (that id)}
-- Uses: queue, celery
local put = P .. 'queue-put:' .. A.publication
if redis.call('EXISTS', put) == 1 then return end

for _, id in ipairs(A.ids) do
  id.has_ended, id.owner = celery_result(id.result)
  id.owner = id.owner or redis.call('GET', P .. 'task-request:' .. id.task)
  if not id.owner then
    -- A task that was forgotten or erased during its call may still be with a worker.
    local call = redis.call('HMGET', P .. 'call:' .. id.task, 'request', 'hold', 'outcome', 'erased')
    id.owner = (call[2] or call[3]) and call[1] or call[4]
  end
  if id.owner and id.owner ~= id.request then return {taken = id.task} end
end
for _, id in ipairs(A.ids) do
  if not id.has_ended then
    redis.call('SET', P .. 'task-request:' .. id.task, id.request, 'EX', A.ttl_s)
    if not id.owner then redis.call('DEL', unpack(id.leftovers)) end
  end
end

redis.call('SET', put, 1, 'EX', 120)
redis.call('LPUSH', queue_list(A.flow), A.message)
queue_grew(A.flow)
