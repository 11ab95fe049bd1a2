-- How full Redis is.

-- Bytes in use, and the limit: maxmemory, or else half of the machine, since saving to disk can double the use.
local function memory_read()
  local info = redis.call('INFO', 'memory')
  local function field(name) return tonumber(info:match('\n' .. name .. ':(%d+)')) or 0 end
  local limit = field('maxmemory') > 0 and field('maxmemory') or math.floor(field('total_system_memory') / 2)
  return field('used_memory') - field('mem_not_counted_for_evict'), limit > 0 and limit or 2 ^ 50
end
