-- Delete tasks' results with all that goes with them, and free their ids. Safe to repeat.
-- Keys:      Celery's results, and see lib/results.lua
-- Arguments: tasks, result_prefix, keys (all that are to go)
-- Reply:     {}
-- Uses: results
for i, score in ipairs(redis.call('ZMSCORE', RESULTS_READ, unpack(A.tasks))) do
  if score then result_unlist(A.result_prefix .. A.tasks[i], A.tasks[i]) end
end
redis.call('UNLINK', unpack(A.keys))
