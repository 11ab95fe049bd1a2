-- What is queued, and what each live worker reports. Changes nothing.
-- Keys:      see lib/queue.lua and heartbeat.lua
-- Arguments: stock (Celery's own lists)
-- Reply:     {depth = [group, count, ...], stock, delayed, leased, workers = [report, ...]}
local workers, stock = {}, 0
for _, packed in ipairs(redis.call('HVALS', P .. 'workers')) do
  local entry = cmsgpack.unpack(packed)
  if entry.until_us > NOW_US then workers[#workers + 1] = entry.report end
end
for _, list in ipairs(A.stock) do stock = stock + redis.call('LLEN', list) end
return {
  depth = redis.call('HGETALL', P .. 'queue-depth'),
  stock = stock,
  delayed = redis.call('ZCARD', P .. 'queue-delayed'),
  leased = redis.call('ZCARD', P .. 'queue-leases'),
  workers = workers,
}
