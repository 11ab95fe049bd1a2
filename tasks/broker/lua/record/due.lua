-- See to a batch of the tasks whose time has come. What an ended one keeps is deleted. One that is past its max_wait
-- is listed, for give_up.lua.
-- Keys:      see lib/task.lua
-- Arguments: optionally task, to look at that one alone
-- Reply:     {overdue = [{task, flow}, ...], more}
-- Uses: task, full
local BATCH = 500
local due, overdue = A.task and {A.task} or redis.call('ZRANGEBYSCORE', TIMERS, 0, NOW_US, 'LIMIT', 0, BATCH), {}
if #due > 0 then write_though_full() end
for _, id in ipairs(due) do
  local task = task_open(id)
  if not task.before.due_us then
    redis.call('ZREM', TIMERS, id)
  elseif task.before.due_us <= NOW_US and task.state.flow then
    redis.call('ZADD', TIMERS, NOW_US + 1e6, id)
    overdue[#overdue + 1] = {task = id, flow = task.state.flow}
  elseif task.before.due_us <= NOW_US then
    task_remove(task)
  end
end
return {overdue = overdue, more = #due == BATCH}
