-- Erasing one task. Its record keeps only the mark `erased`, which stops any worker that has it, and its result is
-- replaced by an error.
-- `told` is {result_prefix, error (as Celery's JSON), ttl_s}.
-- Uses: results

local function erase_task(task, told)
  local record = P .. 'call:' .. task
  result_unlist(told.result_prefix .. task, task)
  redis.call('ZREM', RESULTS_DROPPED, task)
  redis.call('UNLINK', record, P .. 'task-request:' .. task, P .. 'stream:' .. task)
  redis.call('HSET', record, 'erased', 1)
  redis.call('EXPIRE', record, told.ttl_s)
  -- This makes a worker stop a streamed call.
  redis.call('SET', P .. 'stream-reader:' .. task, 'left', 'EX', 3600)
  local result = string.format('{"status": "FAILURE", "result": %s, "traceback": null, "children": [], "task_id": %s}',
    told.error, cjson.encode(task))
  redis.call('SET', told.result_prefix .. task, result, 'EX', told.ttl_s)
  redis.call('PUBLISH', told.result_prefix .. task, result)
end
