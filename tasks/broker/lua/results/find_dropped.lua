-- Of some tasks, those whose result was dropped so long ago that not even an error is left. Changes nothing.
-- Keys:      Celery's results, task-request:<task> (see put.lua), call:<task> (see claim.lua), and see lib/results.lua
-- Arguments: tasks, result_prefix, ttl_s, stock (Celery's own lists)
-- Reply:     {tasks}
-- Uses: results
local function is_in(filter, task)
  local size = redis.call('STRLEN', filter)
  if size == 0 then return false end
  for _, bit in ipairs(gone_bits(task, size)) do
    if redis.call('GETBIT', filter, bit) == 0 then return false end
  end
  return true
end

-- The filter can be wrong, so whatever may still be on its way is left out.
local function is_known(task)
  local record = P .. 'call:' .. task
  return redis.call('EXISTS', A.result_prefix .. task, P .. 'task-request:' .. task, unpack(A.stock)) > 0
    or redis.call('EXISTS', record) > redis.call('HEXISTS', record, 'closed')
end

local tasks, newer, older = {}, gone_key(A.ttl_s, 0), gone_key(A.ttl_s, 1)
for _, task in ipairs(redis.call('EXISTS', newer, older) > 0 and A.tasks or {}) do
  if (is_in(newer, task) or is_in(older, task)) and not is_known(task) then tasks[#tasks + 1] = task end
end
return {tasks = tasks}
