-- The results that have been read, which may be dropped to save memory.
-- Keys: results-read         sorted set of task ids, by when each was first read
--       results-read-bytes   what those results take
--       results-dropped      sorted set of the latest task ids whose result was replaced by an error
--       results-gone:<span>  a Bloom filter of every id that was dropped in one span of result_ttl. It has a fixed
--                            size, may wrongly have an id, and never wrongly lacks one.

local RESULTS_READ, RESULTS_BYTES = P .. 'results-read', P .. 'results-read-bytes'
local RESULTS_DROPPED = P .. 'results-dropped'
-- For a result's key, its expiry and its place in the set.
local RESULT_OVERHEAD = 300

-- With its vectors, if they lie apart. Nothing if there is no result.
local function result_bytes(key, task)
  local bytes, vectors = redis.call('STRLEN', key), P .. 'vectors:' .. task
  if bytes == 0 then return end
  for _, field in ipairs(redis.call('HKEYS', vectors)) do bytes = bytes + redis.call('HSTRLEN', vectors, field) end
  return bytes + RESULT_OVERHEAD
end

-- Call this before a result is replaced or deleted. Gives the bytes that it was counted for, or 0 if it was unread.
local function result_unlist(key, task)
  if redis.call('ZREM', RESULTS_READ, task) == 0 then return 0 end
  local others, total = redis.call('ZCARD', RESULTS_READ), tonumber(redis.call('GET', RESULTS_BYTES) or 0)
  -- One that has expired is taken to have been of the mean size.
  local bytes = others == 0 and total or math.min(result_bytes(key, task) or math.floor(total / (others + 1)), total)
  redis.call('DECRBY', RESULTS_BYTES, bytes)
  return bytes
end

local function result_list(key, task, order)
  local bytes = result_bytes(key, task)
  return bytes and redis.call('ZADD', RESULTS_READ, 'NX', NOW_US + order, task) == 1 and bytes or 0
end

local function gone_key(ttl_s, spans_ago)
  return string.format('%sresults-gone:%d', P, math.floor(NOW_US / 1e6 / ttl_s) - spans_ago)
end

local function gone_bits(task, filter_bytes)
  local digest, bits = redis.sha1hex(task), {}
  for i = 1, 3 do bits[i] = tonumber(digest:sub(i * 8 - 7, i * 8), 16) % (filter_bytes * 8) end
  return bits
end
