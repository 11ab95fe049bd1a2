-- Reads what a customer's calls, or all calls, have cost in the cap's period (the calendar month if there is no cap).
-- Keys:      customer:<id> or fleet
-- Arguments: policy, customer (optional)
-- Reply:     used, held and cap in nano-USD; to; open (holds); units (held, for the fleet).
-- Uses: policy, calendar, meters
Ledger.policy = COMMON[A.policy]
local spend = A.customer and Ledger.meter(redis.call('HGET', Ledger.key(A.customer), 'purse')) or Ledger.fleet()
local cap = spend.cap or (not A.customer and Ledger.policy.cap) or {reset = 1}
local from, to = Ledger.period(cap.reset, Ledger.today())
return {
  used = Ledger.used(spend, from, to), held = Ledger.sum(spend.held, from, to), cap = cap.nano, to = to,
  open = spend.open, units = spend.units or 0,
}
