-- Find the tasks whose max_wait has passed, and forget those of them that have ended.
-- Keys:      see wait_until.lua; task-request:<task> (read), which lasts until the task is acknowledged
-- Arguments: optionally task, to look at that one alone
-- Reply:     {tasks = [{task, fingerprint, model, mark, customer}, ...]}
local waits, found = P .. 'task-waits', {}
for _, task in ipairs(A.task and {A.task} or redis.call('ZRANGEBYSCORE', waits, 0, NOW_US, 'LIMIT', 0, 500)) do
  local key = P .. 'task-wait:' .. task
  local until_us, request, model, mark, customer =
    unpack(redis.call('HMGET', key, 'until_us', 'request', 'model', 'mark', 'customer'))
  if not request or redis.call('GET', P .. 'task-request:' .. task) ~= request then
    redis.call('ZREM', waits, task)
    redis.call('EXPIRE', key, 600)
  elseif tonumber(until_us) <= NOW_US then
    redis.call('ZADD', waits, NOW_US + 1e6, task)
    found[#found + 1] = {task = task, fingerprint = request, model = model, mark = mark, customer = customer or nil}
  end
end
return {tasks = found}
