-- Note when a task's max_wait ends, and say how long that is from now.
-- Keys:      task-wait:<task>  hash: until_us, request (its fingerprint), model, mark (its customer's, or ''),
--            customer (if it has one)
--            task-waits  sorted set of tasks, by when to look at each again; call:<task> (see give_up.lua)
-- Arguments: task, fingerprint, model, mark, customer, wait_us, ttl_s,
--            is_sender (a worker keeps the time that it finds)
-- Reply:     {left_us}
local key, call = P .. 'task-wait:' .. A.task, P .. 'call:' .. A.task
local until_us, request = unpack(redis.call('HMGET', key, 'until_us', 'request'))
if A.is_sender or request ~= A.fingerprint then
  -- The id is another request's, so this one is about to be refused.
  if (redis.call('GET', P .. 'task-request:' .. A.task) or A.fingerprint) ~= A.fingerprint then
    return {left_us = A.wait_us}
  end
  until_us = NOW_US + A.wait_us
  redis.call('HSET', key, 'until_us', until_us, 'request', A.fingerprint, 'model', A.model, 'mark', A.mark)
  if A.customer then redis.call('HSET', key, 'customer', A.customer) else redis.call('HDEL', key, 'customer') end
  redis.call('EXPIRE', key, A.ttl_s)
  -- The sender has yet to queue the task.
  redis.call('ZADD', P .. 'task-waits', math.max(until_us, NOW_US + 1e6), A.task)
  if redis.call('HDEL', call, 'overdue') == 1 then redis.call('HDEL', call, 'outcome') end
end
return {left_us = tonumber(until_us) - NOW_US}
