-- Reads what a balance leaves out: grants, the cap, and whether calls are being refused. Writes nothing.
-- Keys:      customer:<id>, fleet
-- Arguments: policy, meters (a list of {customer, entitlement})
-- Reply:     rows, each with drawn (what grants paid for in the period), grants ([{left, until_us}, ...]), refused
--            (what the last call needed, if it was refused) and spend; and the fleet's spend.
--            Each spend is {used, held, cap and refused in nano-USD; to}.
-- Uses: policy, calendar, meters
Ledger.policy = COMMON[A.policy]

local function read_spend(packed, default_cap)
  local spend = Ledger.meter(packed)
  local cap = spend.cap or default_cap or {reset = 1}
  local from, to = Ledger.period(cap.reset, Ledger.today())
  return {
    used = Ledger.used(spend, from, to), held = Ledger.sum(spend.held, from, to), cap = cap.nano, to = to,
    refused = spend.refused,
  }
end

local rows = {}
for i, name in ipairs(A.meters) do
  local own = redis.call('HMGET', Ledger.key(name[1]), 'meter:' .. name[2], 'purse', 'plan')
  local meter, grants = Ledger.meter(own[1]), {}
  for _, grant in ipairs(meter.grants or {}) do
    if Ledger.granted({grants = {grant}}, WALL_US) > 0 then grants[#grants + 1] = grant end
  end
  local from, to = Ledger.period(Ledger.account(name[1], name[2], own[3]).rule.reset, Ledger.today())
  rows[i] = {
    drawn = Ledger.used(meter.drawn, from, to), grants = grants, refused = meter.refused, spend = read_spend(own[2]),
  }
end
return {rows = rows, fleet = read_spend(redis.call('HGET', Ledger.FLEET, 'purse'), Ledger.policy.cap)}
