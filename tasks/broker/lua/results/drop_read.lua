-- Drop a batch of the results that were read longest ago, if they are over their budget or Redis is short of memory.
-- It follows measure.lua. Each leaves a tombstone, and the latest also an error that any Celery app can read.
-- Keys:      see lib/task.lua and lib/tombstones.lua; results-errors, the list of the tasks that have such an error
-- Arguments: error (as Celery's JSON), ttl_s, budget (bytes), wanted (bytes that are about to be added)
-- Reply:     {more}
-- Uses: celery, tombstones, full
local BATCH, MOST_ERRORS, MOST_FILTER_BYTES = 200, 100, 2 ^ 24
local all, errors = memory_account(), P .. 'results-errors'
local budget = math.min(A.budget, all.limit / 4)
-- The rest of the budget is for the filters and the errors.
local allowed = math.min(budget * 0.75, TIGHT * all.limit - memory_needed() - A.wanted)
if all.read <= math.max(allowed, 0) then return {more = false} end

write_though_full()
local filter = gone_key(A.ttl_s, 0)
if redis.call('EXISTS', filter) == 0 then
  redis.call('SETBIT', filter, math.floor(math.min(budget / 16, MOST_FILTER_BYTES)) * 8 - 1, 0)
  redis.call('EXPIRE', filter, 2 * A.ttl_s)
end
local filter_bytes, oldest = redis.call('STRLEN', filter), redis.call('ZRANGE', RESULTS_READ, 0, BATCH - 1)
for _, id in ipairs(oldest) do
  if all.read <= allowed then break end
  local _, request = celery_result(id)
  local task = task_open(id)
  if task.state.named and request then spent_add(id, request, task.state.ends) end
  task_remove(task)
  for _, bit in ipairs(gone_bits(id, filter_bytes)) do redis.call('SETBIT', filter, bit, 1) end
  redis.call('SET', RESULT_PREFIX .. id, celery_failure(id, A.error, request), 'EX', A.ttl_s)
  if redis.call('LPUSH', errors, id) > MOST_ERRORS then
    local old = redis.call('RPOP', errors)
    -- An id that is in use again has a record.
    if redis.call('EXISTS', P .. 'call:' .. old) == 0 then redis.call('DEL', RESULT_PREFIX .. old) end
  end
end
spent_trim(all.limit, A.ttl_s)
return {more = #oldest == BATCH and all.read > allowed}
