-- Reads meters, and puts right their place in the ranking, which a reset or a new plan makes stale.
-- Keys:      customer:<id>, ranking
-- Arguments: policy, meters (a list of {customer, entitlement}; the entitlement is optional)
-- Reply:     rows, each with customer, entitlement, plan, mode, used, held, limit, granted, left, to, problem.
-- Uses: policy, calendar, meters
Ledger.policy = A.policy
local rows = {}
for i, name in ipairs(A.meters) do
  local account = Ledger.find(name[1], name[2])
  local entitlement, rule = account.entitlement or '', account.rule
  local meter = Ledger.meter(redis.call('HGET', Ledger.key(name[1]), 'meter:' .. entitlement))
  local from, to = Ledger.period(rule.reset, Ledger.today())
  local limit, granted = Ledger.limit(meter, rule), Ledger.granted(meter, NOW_US)
  local used, room = Ledger.plan_room(meter, limit or 0, from, to)
  local held = Ledger.sum(meter.held, from, to)
  local ranked = redis.call('ZSCORE', Ledger.RANKING, name[1] .. '\t' .. entitlement)
  if ranked and tonumber(ranked) ~= used then Ledger.rank(account, used) end
  rows[i] = {
    customer = name[1], entitlement = account.entitlement, plan = account.plan, problem = account.problem,
    mode = rule.mode, used = used, held = held, limit = limit, granted = granted, to = to,
    left = limit and math.max(0, room + granted - held),
  }
end
return {rows = rows}
