-- Small MessagePack records, and a cap on how many of a kind there are.
local function read_record(key)
  local packed = redis.call('GET', key)
  return packed and cmsgpack.unpack(packed)
end

local function write_record(key, record, ttl_s)
  redis.call('SET', key, cmsgpack.pack(record), 'EX', ttl_s)
end

-- `index` is a sorted set of names, by the time of their last use.
local function mark_used(index, name, ttl_s)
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
