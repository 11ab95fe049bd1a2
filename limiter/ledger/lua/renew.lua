-- Moves the deadline of each hold that is still open.
-- Keys:      holds
-- Arguments: ids, ttl_us
-- Reply:     empty.
-- Uses: policy
for _, id in ipairs(A.ids) do
  redis.call('ZADD', Ledger.OPEN, 'XX', NOW_US + A.ttl_us, id)
end
