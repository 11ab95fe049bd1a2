-- Add a message to its flow, unless its task id belongs to another request. Takes effect once.
-- Keys:      see lib/queue.lua; queue-put:<publication>, kept for as long as a sender may retry;
--            task-request:<task>, the fingerprint of a task that has yet to end; the task's Celery result (read)
-- Arguments: flow, message, publication, and to check the id: task, fingerprint, result_key, ttl_s,
--            leftovers (keys that an earlier use of the id may have left)
-- Reply:     {} or {taken}
-- Uses: queue, celery
local put = P .. 'queue-put:' .. A.publication
if redis.call('EXISTS', put) == 1 then return end

if A.fingerprint then
  local pending = P .. 'task-request:' .. A.task
  local has_ended, owner = celery_result(A.result_key)
  if not has_ended then owner = redis.call('GET', pending) end
  if owner and owner ~= A.fingerprint then return {taken = true} end
  if not has_ended then
    redis.call('SET', pending, A.fingerprint, 'EX', A.ttl_s)
    if not owner then redis.call('DEL', unpack(A.leftovers)) end
  end
end

redis.call('SET', put, 1, 'EX', 120)
redis.call('LPUSH', queue_list(A.flow), A.message)
queue_grew(A.flow)
