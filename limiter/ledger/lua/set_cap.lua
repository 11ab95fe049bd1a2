-- Sets or removes a cap on money.
-- Keys:      customer:<id> or fleet
-- Arguments: customer (left out for the deployment), cap ({nano, reset, warn_at}; left out to remove it)
-- Reply:     empty.
-- Uses: policy, meters
local key = A.customer and Ledger.key(A.customer) or Ledger.FLEET
local spend = Ledger.meter(redis.call('HGET', key, 'purse'))
spend.cap, spend.refused_us = A.cap, nil
redis.call('HSET', key, 'purse', cmsgpack.pack(spend))
