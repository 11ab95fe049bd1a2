-- Note that some results have been read. Takes effect once.
-- Keys:      see lib/task.lua
-- Arguments: tasks
-- Reply:     {}
-- Uses: task, full
write_though_full()
for _, id in ipairs(A.tasks) do
  local task = task_open(id)
  -- Another Celery app's workers store results with no record.
  local ttl_s = not (task.state.kept or task.is_erased) and redis.call('TTL', RESULT_PREFIX .. id) or -2
  if ttl_s > -2 then
    task_keep(task, redis.call('STRLEN', RESULT_PREFIX .. id) + RESULT_OVERHEAD, ttl_s < 0 and WAITING_KEPT_S or ttl_s)
  end
  if task.state.kept and not task.state.offer then
    task.state.read = true
    task_save(task)
  end
end
