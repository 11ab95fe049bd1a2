-- What Redis has on some tasks, apart from their messages. Changes nothing.
-- Keys:      call:<task> (see claim.lua), task-request:<task> (see put.lua), queue-leases, queue-delayed, results
-- Arguments: tasks, result_prefix
-- Reply:     {tasks = [{has_result, is_pending, is_closed, has_left (its request has), and if a
--            delivery has claimed it: lease, with lease_us (how long that still runs) or delay_us}, ...]}
-- Uses: celery, lease_times
local tasks = {}
for i, task in ipairs(A.tasks) do
  local owner, sent, outcome, closed =
    unpack(redis.call('HMGET', P .. 'call:' .. task, 'owner', 'sent', 'outcome', 'closed'))
  tasks[i] = with_lease_times({
    has_result = FINAL_STATES[celery_state(A.result_prefix .. task) or ''] or false,
    is_pending = redis.call('EXISTS', P .. 'task-request:' .. task) == 1,
    is_closed = closed ~= false, has_left = (sent or outcome) ~= false,
    lease = owner or nil,
  }, owner)
end
return {tasks = tasks}
