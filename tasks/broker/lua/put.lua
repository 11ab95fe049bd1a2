-- Add a message to its flow, unless a task id that it will use belongs to another request. Takes effect once.
-- Keys:      see lib/queue.lua; queue-put:<publication>, kept for as long as a sender may retry;
--            task-request:<task>, the fingerprint of a task that has yet to end;
--            call:<task> (see claim.lua) and the task's Celery result (both read);
--            queue-allowance, the bytes that may be added before Redis's memory is read again
--            queue-carriers:<mark>, digests of the customers whose messages may carry later tasks of that one
-- Arguments: flow, message, publication, ttl_s, customer, marks; ids, a list of {task, request (its fingerprint),
--            result (its key), leftovers (keys that an earlier use of the id may have left)}; and unless the task
--            must be taken, full_share and largest_share (of Redis's limit: for all that it holds, and for this one)
-- Reply:     {}, {taken (that id)}, or {used, limit, is_too_large} if there is no room
-- Uses: queue, celery, memory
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

-- Reading the memory costs as much as all the rest, so it is done once for each 200th of the limit.
local allowance = P .. 'queue-allowance'
local left = A.full_share and redis.pcall('DECRBY', allowance, #A.message)
if left and (type(left) == 'table' or left < 0) then
  local used, limit = memory_read()
  -- What is used includes this script's own copy of the message.
  local room, is_too_large = limit * A.full_share - used, #A.message > limit * A.largest_share
  if room < 0 or is_too_large then return {used = used, limit = limit, is_too_large = is_too_large} end
  redis.call('SET', allowance, math.floor(math.min(room, limit / 200)), 'EX', 1)
end

for _, id in ipairs(A.ids) do
  if not id.has_ended then
    redis.call('SET', P .. 'task-request:' .. id.task, id.request, 'EX', A.ttl_s)
    if not id.owner then redis.call('DEL', unpack(id.leftovers)) end
  end
end

for _, mark in ipairs(A.marks) do
  redis.call('SADD', P .. 'queue-carriers:' .. mark, redis.sha1hex(A.customer))
  redis.call('EXPIRE', P .. 'queue-carriers:' .. mark, A.ttl_s)
end
redis.call('SET', put, 1, 'EX', 120)
redis.call('LPUSH', queue_list(A.flow), A.message)
queue_grew(A.flow)
