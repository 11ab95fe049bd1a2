-- Drop a batch of the results that were read longest ago, if they are over their budget or Redis is short of memory.
-- Each is replaced by an error, which any Celery app can read. The oldest of those errors go too.
-- Keys:      Celery's results; call:<task> (see close.lua); queue-put:<publication> (see put.lua);
--            the keys of streams and vectors; see lib/results.lua
-- Arguments: result_prefix, error (as Celery's JSON), ttl_s, budget (bytes), budget_share and tight_share (of the
--            limit), wanted (bytes that are about to be added)
-- Reply:     {used, limit, more}
-- Uses: memory, results
local BATCH, ERROR_BYTES, MOST_FILTER_BYTES = 200, 700, 2 ^ 24
-- A repeat of a message comes soon or never, so the mark against it can go this much earlier. If memory is short,
-- the marks go at once, and the error stands in for them.
local CLOSED_EARLIER_S = 480
local used, limit = memory_read()
local budget, short = math.min(A.budget, limit * A.budget_share), used + A.wanted - limit * A.tight_share
local error_start = '{"status": "FAILURE", "result": ' .. A.error

local function remember(task)
  local key = gone_key(A.ttl_s, 0)
  local size = redis.call('STRLEN', key)
  if size == 0 then
    size = math.floor(math.min(budget / 16, MOST_FILTER_BYTES))
    redis.call('SETBIT', key, size * 8 - 1, 0)
    redis.call('EXPIRE', key, 2 * A.ttl_s)
  end
  for _, bit in ipairs(gone_bits(task, size)) do redis.call('SETBIT', key, bit, 1) end
end

local function drop(task)
  local key, record = A.result_prefix .. task, P .. 'call:' .. task
  local bytes, tail = result_unlist(key, task), redis.call('GETRANGE', key, -160, -1)
  if tail == '' then return bytes end
  -- The marks keep the id taken, and let an erasure find it.
  local marks = tail:match(', "tokenpace_customer": "%x+".*$') or tail:match(', "tokenpace_request": "%x+"}$') or '}'
  local rest = ', "traceback": null, "children": [], "task_id": ' .. cjson.encode(task) .. marks
  redis.call('SET', key, error_start .. rest, 'KEEPTTL')
  redis.call('DEL', P .. 'stream:' .. task, P .. 'stream-reader:' .. task, P .. 'vectors:' .. task)
  redis.call('ZADD', RESULTS_DROPPED, NOW_US, task)
  local publication = redis.call('HGET', record, 'closed')
  if publication and short > 0 then
    redis.call('DEL', record, P .. 'queue-put:' .. publication)
  elseif publication then
    redis.call('EXPIRE', record, redis.call('TTL', record) - CLOSED_EARLIER_S)
  end
  remember(task)
  return bytes
end

-- A quarter of the budget is for the errors and the filters.
local over = math.max(tonumber(redis.call('GET', RESULTS_BYTES) or 0) - budget * 0.75, short)
local expired_us, count = NOW_US - A.ttl_s * 1e6, 0
local oldest = redis.call('ZRANGE', RESULTS_READ, 0, over > 0 and BATCH - 1 or 0, 'WITHSCORES')
for i = 1, #oldest, 2 do
  if over <= 0 and tonumber(oldest[i + 1]) > expired_us then break end
  over, count = over - drop(oldest[i]), count + 1
end

local spare = redis.call('ZCARD', RESULTS_DROPPED) - math.floor(budget / (short > 0 and 32 or 8) / ERROR_BYTES)
if spare > 0 then
  local errors = redis.call('ZPOPMIN', RESULTS_DROPPED, math.min(spare, BATCH))
  for i = 1, #errors, 2 do
    local key = A.result_prefix .. errors[i]
    if redis.call('GETRANGE', key, 0, #error_start - 1) == error_start then redis.call('DEL', key) end
  end
end
return {used = used, limit = limit, more = count > 0 and count == #oldest / 2 or spare > BATCH}
