-- Reads meters, and puts right their place in the ranking, which a reset or a new plan makes stale.
-- Keys:      customer:<id>, members:<id>, ranking
-- Arguments: policy, meters (a list of {customer, entitlement, member}; the last two are optional)
-- Reply:     rows, each with customer, member, entitlement, plan, mode, used, held, limit, granted, left, to,
--            problem.
-- Uses: policy, calendar, meters
Ledger.policy = COMMON[A.policy]
local rows = {}
for i, name in ipairs(A.meters) do
  local account = Ledger.find(name[1], name[2])
  local entitlement, rule = account.entitlement or '', account.rule
  local meter = Ledger.meter(redis.call('HGET', Ledger.key(name[1]), 'meter:' .. entitlement))
  local member = name[3]
  if member then
    meter = Ledger.meter(redis.call('HGET', P .. 'members:' .. name[1], member .. '\t' .. entitlement))
    rule = {mode = 'hard', limit = rule.per_member, reset = rule.reset}
  end
  local from, to = Ledger.period(rule.reset, Ledger.today())
  local limit, granted = Ledger.limit(meter, rule.limit), Ledger.granted(meter, WALL_US)
  local used, room = Ledger.plan_room(meter, limit or 0, from, to)
  local held = Ledger.sum(meter.held, from, to)
  local ranked = not member and redis.call('ZSCORE', Ledger.RANKING, name[1] .. '\t' .. entitlement)
  if ranked and tonumber(ranked) ~= used then Ledger.rank(account, used) end
  rows[i] = {
    customer = name[1], entitlement = account.entitlement, plan = account.plan, problem = account.problem,
    mode = rule.mode, used = used, held = held, limit = limit, granted = granted, to = to,
    left = limit and math.max(0, room + granted - held), member = member,
  }
end
return {rows = rows}
