-- Reads meters, and puts right their place in the ranking, which a reset or a new plan makes stale.
-- Keys:      customer:<id>, members:<id>, ranking
-- Arguments: policy, meters (a list of {customer, entitlement, member}; the last two are optional)
-- Reply:     rows, each with customer, member, entitlement, plan, mode, used, held, limit, carried, granted, left, to,
--            suspended, refused (what the last call needed, if it was refused), and problem (as account.lua gives it).
-- Uses: plans, calendar, meters, rollover, catalog, full
Ledger.policy = COMMON[A.policy]
write_though_full()
local rows = {}
for i, name in ipairs(A.meters) do
  local account = Ledger.find(name[1], name[2])
  local entitlement, rule, terms = account.entitlement or '', account.rule, account.terms
  local meter = Ledger.meter(redis.call('HGET', Ledger.key(name[1]), 'meter:' .. entitlement))
  local member = name[3]
  if member then
    meter = Ledger.meter(redis.call('HGET', P .. 'members:' .. name[1], member .. '\t' .. entitlement))
    rule = {mode = 'hard', limit = rule.per_member, reset = rule.reset}
  end
  local from, to = Ledger.period(rule.reset, Ledger.slot(terms), terms)
  local limit, carried = Ledger.period_limit(meter, rule, terms, from)
  local used, room = Ledger.plan_room(meter, limit or 0, from, to)
  local held, granted = Ledger.sum(meter.held, from, to), Ledger.granted(meter, Ledger.now_us)
  local ranked = not member and redis.call('ZSCORE', Ledger.RANKING, name[1] .. '\t' .. entitlement)
  if ranked and tonumber(ranked) ~= used then Ledger.rank(account, used) end
  rows[i] = {
    customer = name[1], entitlement = account.entitlement, plan = account.plan, member = member, to = to,
    mode = rule.mode, used = used, held = held, limit = limit, carried = carried, granted = granted,
    left = terms.suspended and 0 or limit and math.max(0, room + granted - held), suspended = terms.suspended or false,
    refused = meter.refused, problem = account.problem and Ledger.problem_reply(account),
  }
end
return {rows = rows}
