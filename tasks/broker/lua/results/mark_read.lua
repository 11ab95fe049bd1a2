-- Note that some results have been read. Takes effect once.
-- Keys:      Celery's results (read), queue-allowance (see put.lua), and see lib/results.lua
-- Arguments: tasks, result_prefix
-- Reply:     {}
-- Uses: results
-- A full Redis lets a script go on if its first write adds nothing, and these notes are what frees it.
redis.call('DEL', P .. 'queue-allowance')
local bytes = 0
for order, task in ipairs(A.tasks) do bytes = bytes + result_list(A.result_prefix .. task, task, order) end
redis.call('INCRBY', RESULTS_BYTES, bytes)
