-- Recording use: the meter, grants, money, the day's usage row and the events. Settle and allow end here.
-- Uses: policy, calendar, events, meters, money, rates, rows, warnings

-- Grants are sorted by expiry. One that was live when the hold was admitted still pays for it.
local function draw_on_grants(meter, hold, wanted)
  local drawn = 0
  for _, grant in ipairs(meter.grants or {}) do
    if (grant.until_us or math.huge) > hold.at_us then
      local part = math.min(grant.left, wanted - drawn)
      grant.left, drawn = grant.left - part, drawn + part
    end
  end
  if drawn > 0 then
    meter.drawn = meter.drawn or {total = 0}
    Ledger.add(meter.drawn, hold.day, drawn)
  end
  return drawn
end

-- Gives the period's use, and the parts of `value` that came from grants and that are overage.
local function add_use(meter, rule, hold, value)
  local from, to = Ledger.period(rule.reset, hold.day)
  local limit = rule.mode ~= 'observe' and Ledger.limit(meter, rule.limit) or math.huge
  local used, room = Ledger.plan_room(meter, limit, from, to)
  local beyond = math.max(0, value - room)
  local drawn = beyond > 0 and draw_on_grants(meter, hold, beyond) or 0
  Ledger.add(meter, hold.day, value)
  if to > Ledger.today() then Ledger.rank(hold, used + value) end
  return used + value, drawn, rule.mode == 'soft' and beyond - drawn or 0
end

-- `use` is {id, value, tokens, cost, estimated, task_id}. With `tokens`, `value` is their sum; without, it is in units.
-- With `paid`, the call has been charged an estimate, and only what it used beyond that is added.
-- Gives {used (in the period), cost (nil when unknown), amount (in units), size (in tokens)}.
function Ledger.record(books, rule, hold, use)
  local value, tokens = use.value, use.tokens or {0, 0, 0, 0}
  local size = use.tokens and value or Ledger.tokens_of(hold.rates, value, hold.input)
  if use.tokens and hold.rates then value = Ledger.charge_for(hold.rates, tokens) end
  -- A strict hold is the most that its call can use, so a guess above it is wrong.
  if use.estimated and rule.strict and value > hold.amount then
    value, size = hold.amount, hold.tokens or hold.amount
  end
  local by_tariff = Ledger.tariff_cost(hold.line, size)
  local cost = use.cost or (use.estimated and by_tariff) or Ledger.unit_cost(hold.overhead, value) or by_tariff
  if use.paid then
    value, cost = math.max(value - use.paid.amount, 0), cost and math.max(cost - (use.paid.cost or 0), 0)
    for i, count in ipairs(use.paid.tokens or {}) do tokens[i] = math.max(tokens[i] - count, 0) end
  end
  local revenue, estimated = Ledger.unit_cost(hold.price, value) or 0, use.estimated and 1 or 0
  local used, drawn, overage = add_use(books.meter, rule, hold, value)
  if books.member then Ledger.add(books.member, hold.day, value) end
  Ledger.add(books.spend, hold.day, cost or 0)
  Ledger.add(books.fleet, hold.day, cost or 0)
  Ledger.save(books)
  Ledger.add_row(hold, {
    use.paid and 0 or 1, value, drawn, overage, estimated, estimated * value, cost and 0 or 1,
    tokens[1], tokens[2], tokens[3], tokens[4], cost or 0, revenue,
  })
  Ledger.emit('meter-changed', hold, 'amount', value, 'used', used, 'granted', drawn, 'day', hold.day,
    'model', hold.model or '', 'cost_nano', cost or '', 'revenue_nano', revenue, 'estimated', estimated, 'hold', use.id,
    'member', hold.member or '', 'tags', hold.tags or '', 'task_id', use.task_id or '',
    'tokens', use.tokens and string.format('%d %d %d %d', unpack(tokens)) or '')
  if overage > 0 then
    Ledger.emit('meter-overage', hold, 'amount', overage, 'price_nano', Ledger.unit_cost(hold.price, overage) or 0,
      'day', hold.day, 'hold', use.id)
  end
  Ledger.warn(books, rule, hold, value, cost or 0)
  return {used = used, cost = cost, amount = value, size = size}
end
