-- How full Redis is, and how much of that is results. Changes nothing.
-- Keys:      Celery's results, and see lib/results.lua
-- Arguments: result_prefix, sample (about how many keys to judge all results by; 0 for none)
-- Reply:     {used, limit, read, results}
-- Uses: memory, results
local used, limit = memory_read()
local keys, bytes = A.sample > 0 and redis.call('SCAN', 0, 'COUNT', A.sample)[2] or {}, 0
for _, key in ipairs(keys) do
  if key:sub(1, #A.result_prefix) == A.result_prefix then
    bytes = bytes + (result_bytes(key, key:sub(#A.result_prefix + 1)) or 0)
  end
end
local results = bytes > 0 and math.floor(bytes * redis.call('DBSIZE') / #keys) or 0
return {used = used, limit = limit, read = tonumber(redis.call('GET', RESULTS_BYTES) or 0), results = results}
