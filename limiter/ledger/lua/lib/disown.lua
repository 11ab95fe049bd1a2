-- Handing a hold of an erased customer to the account that they all share.
-- Uses: policy, meters, holds

local function disown_hold(id, customer)
  local packed = redis.call('GET', Ledger.hold_key(id))
  local hold = packed and cmsgpack.unpack(packed)
  if not hold or hold.customer ~= customer then return end
  local function count(sign)
    local books = Ledger.load(hold)
    Ledger.count_hold(books, hold, sign)
    Ledger.save(books)
  end
  local is_open = redis.call('ZSCORE', Ledger.OPEN, id)
  if is_open then count(-1) end
  Ledger.disown(hold)
  if is_open then count(1) end
  redis.call('SET', Ledger.hold_key(id), cmsgpack.pack(hold), 'KEEPTTL')
end
