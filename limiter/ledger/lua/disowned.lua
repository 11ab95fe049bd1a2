-- Whether an erasure has handed a hold to the erased customers' account. Changes nothing.
-- Keys:      hold:<id>
-- Arguments: id
-- Reply:     {is_disowned}
-- Uses: policy, meters, holds
local packed = redis.call('GET', Ledger.hold_key(A.id))
return {is_disowned = packed and cmsgpack.unpack(packed).customer == Ledger.ERASED}
