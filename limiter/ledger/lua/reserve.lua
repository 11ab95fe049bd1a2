-- Holds room for one call. Follows account.lua.
-- Keys:      customer:<id>, fleet, hold:<id>, holds, ranking, events
-- Arguments: id, ttl_us, and optionally model, value, cold, at_least, strict_value, line, either_cost
-- Reply:     id and hold (the record); or a denial, which stops the chain.
-- Uses: policy, meters, holds, admit
local key = Ledger.hold_key(A.id)
if redis.call('ZSCORE', Ledger.OPEN, A.id) then
  redis.call('ZADD', Ledger.OPEN, NOW_US + A.ttl_us, A.id)
  return {id = A.id, hold = cmsgpack.unpack(redis.call('GET', key))}
end
local denial, hold, books = Ledger.admit(Ledger.current, A)
if denial then return denial end
Ledger.count_hold(books, hold, 1)
Ledger.save(books)
redis.call('SET', key, cmsgpack.pack(hold))
redis.call('ZADD', Ledger.OPEN, NOW_US + A.ttl_us, A.id)
return {id = A.id, hold = hold}
