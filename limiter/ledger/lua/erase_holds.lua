-- Hands a customer's expired holds, which can still be settled, to the erased customers' account. Safe to repeat.
-- Keys:      hold:<id>, holds (read)
-- Arguments: policy, customer, ids (of any customer's holds)
-- Reply:     empty.
-- Uses: policy, disown
Ledger.policy = COMMON[A.policy]
for _, id in ipairs(A.ids) do
  if not redis.call('ZSCORE', Ledger.OPEN, id) then disown_hold(id, A.customer) end
end
