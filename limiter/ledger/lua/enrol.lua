-- Gives a customer who has made no call an empty meter, so that they are listed. Safe to repeat.
-- Keys:      customer:<id>, ranking
-- Arguments: customer, entitlements
-- Reply:     empty.
-- Uses: policy, meters
for _, entitlement in ipairs(A.entitlements) do
  if redis.call('HSETNX', Ledger.key(A.customer), 'meter:' .. entitlement, cmsgpack.pack(Ledger.meter())) == 1 then
    Ledger.rank({customer = A.customer, entitlement = entitlement}, 0)
  end
end
