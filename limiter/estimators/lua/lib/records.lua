-- Small MessagePack records, and a cap on how many of a kind there are.
-- A script reads and writes each record once, however many calls use it.
local records, marked = {}, {}

local function read_record(key)
  if not records[key] then
    local packed = redis.call('GET', key)
    records[key] = {key = key, record = packed and cmsgpack.unpack(packed)}
  end
  return records[key].record
end

local function store_record(entry)
  if entry.record then redis.call('SET', entry.key, cmsgpack.pack(entry.record), 'EX', entry.ttl_s) end
end

local function write_record(key, record, ttl_s)
  local entry = records[key] or {key = key}
  records[key], entry.record, entry.ttl_s, AT_END[entry] = entry, record, ttl_s, store_record
end

local function drop_record(key)
  if records[key] then records[key].record = false end
  redis.call('DEL', key)
end

-- `index` is a sorted set of names, by the time of their last use.
local function mark_used(index, name, ttl_s)
  if marked[index] == name then return end
  marked[index] = name
  redis.call('ZADD', index, math.floor(NOW_US / 1000000), name)
  redis.call('EXPIRE', index, ttl_s)
end

-- Whether `index` can take `name`. A full one gives up a name that has been idle for `idle_s`, and calls `forget`
-- with it, so that a flood of junk does not shut real names out for good.
local function has_room(index, name, cap, idle_s, forget)
  if redis.call('ZCARD', index) < cap or redis.call('ZSCORE', index, name) then return true end
  local idle = redis.call('ZRANGEBYSCORE', index, '-inf', math.floor(NOW_US / 1000000) - idle_s, 'LIMIT', 0, 1)[1]
  if not idle then return false end
  redis.call('ZREM', index, idle)
  forget(idle)
  return true
end
