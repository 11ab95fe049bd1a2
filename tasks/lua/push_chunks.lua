-- Append to a task's stream of text. Chunks that are already there are skipped.
-- Keys:      stream:<task>  Redis stream; an entry with empty text marks the end
--            call:<task> (read; see broker/lua/record/claim.lua)
-- Arguments: task, first (the number of the first chunk, from 0), texts, ttl_s, mark (its customer's, if any)
-- Reply:     {}
if redis.call('HEXISTS', P .. 'call:' .. A.task, 'erased') == 1 then return end
local key = P .. 'stream:' .. A.task
for i = math.max(redis.call('XLEN', key) - A.first, 0) + 1, #A.texts do
  redis.call('XADD', key, '*', 'text', A.texts[i], 'mark', A.first + i == 1 and A.mark or '')
end
redis.call('EXPIRE', key, A.ttl_s)
