-- The one decision behind reserve, check and allow: does an amount fit the limits, the grants and both caps?
-- A gate is {reason, book, limit, used, held, room, free, from, to}: `room` ignores open holds, and `free` counts them.
-- Uses: policy, calendar, events, meters, settle, money, overshoot, rates, claims

local REFUSAL_EVENT_GAP_US = 60e6

-- Holds from earlier periods take none of this period's room, but what their own period cannot pay falls on grants.
local function owed_to_grants(meter, limit, reset, from)
  local owed, seen = 0, {}
  for day in pairs(meter.held) do
    local start, stop = Ledger.period(reset, day)
    if day < from and not seen[start] then
      local _, room = Ledger.plan_room(meter, limit, start, stop)
      owed, seen[start] = owed + math.max(0, Ledger.sum(meter.held, start, stop) - room), true
    end
  end
  return owed
end

local function limit_gate(meter, planned, reset, from, to)
  local limit = Ledger.limit(meter, planned)
  if not limit then return end
  local used, room = Ledger.plan_room(meter, limit, from, to)
  local held, granted = Ledger.sum(meter.held, from, to), Ledger.granted(meter, WALL_US)
  local owed = granted > 0 and math.min(granted, owed_to_grants(meter, limit, reset, from)) or 0
  return {
    reason = 'limit', book = meter, limit = limit, used = used, held = held, granted = granted, from = from, to = to,
    room = room + granted, free = room + granted - held - owed,
    restored_us = limit < (planned or math.huge) and meter.override.until_us or nil,
  }
end

local function cap_gate(reason, spend, cap)
  if not cap then return end
  local from, to = Ledger.period(cap.reset, Ledger.today())
  local used, held = Ledger.used(spend, from, to), Ledger.sum(spend.held, from, to)
  return {
    reason = reason, book = spend, money = true, limit = cap.nano, used = used, held = held, from = from, to = to,
    room = cap.nano - used, free = cap.nano - used - held,
  }
end

-- A size is a count of tokens and the units that they come to. This is what one costs us.
local function hold_cost(ask, rule, tokens, units, tariff)
  local by_tariff, by_unit = Ledger.tariff_cost(tariff or ask.tariff, tokens), Ledger.unit_cost(rule.overhead, units)
  -- Unless the call's usage will be priced, settle may charge either figure.
  if by_tariff and by_unit and ask.either_cost then return math.max(by_tariff, by_unit) end
  return by_tariff or by_unit
end

local function units_and_cost(ask, rule, tokens)
  local units = Ledger.units_of(ask.rates, tokens, ask.input)
  return units, hold_cost(ask, rule, tokens, units)
end

-- The size of `largest` or `strict_value`. They are in tokens if the caller says how much of them can be input.
local function bound_size(ask, bound)
  if ask.largest_input then return bound, Ledger.units_of(ask.rates, bound, ask.largest_input) end
  return Ledger.tokens_of(ask.rates, bound, ask.input), bound
end

-- The first gate whose `space` ('room' or 'free') is too small. A hold of nothing needs some room too.
local function first_closed(gates, space, amount, nano)
  for _, gate in ipairs(gates) do
    if math.max(1, gate.money and nano or amount) > gate[space] then return gate end
  end
end

-- The most tokens from `low` to `high` that would fit with no holds open, or else `low`.
local function largest_fit(gates, ask, rule, low, high)
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if first_closed(gates, 'room', units_and_cost(ask, rule, middle)) then high = middle - 1 else low = middle end
  end
  return low
end

-- A refused call teaches nothing, so a prediction that no reset could make room for would refuse every call for good.
local function never_fits(gates, ask, rule, tokens)
  local units, nano = units_and_cost(ask, rule, tokens)
  for _, gate in ipairs(gates) do
    if (gate.money and nano or units) > math.max(gate.limit, gate.room) then return true end
  end
end

-- For a call of which nothing is learned. With rates, what its stated input comes to is already certain.
local function first_hold(ask, rule)
  if not ask.rates then return rule.increment end
  if Ledger.is_free(ask.rates) then return 0 end
  return math.max(rule.increment, Ledger.units_of(ask.rates, ask.input or 0, ask.input))
end

-- Gives tokens, units, and whether they were predicted.
local function choose_size(gates, ask, rule, open)
  if rule.strict then
    if not ask.strict_value then return end
    return bound_size(ask, ask.strict_value)
  end
  local units, least = ask.value, ask.at_least
  if ask.prediction and not units then
    local tokens, trusted = ask.prediction(open)
    if not (ask.cold and never_fits(gates, ask, rule, tokens)) then
      if trusted or not ask.cold or ask.cold <= tokens then
        local most = not ask.largest_input and ask.largest or math.huge
        return tokens, math.min(Ledger.units_of(ask.rates, tokens, ask.input), most), true
      end
      least = tokens
    end
  end
  units = units or not ask.cold and math.min(first_hold(ask, rule), ask.largest or math.huge)
  if units then return Ledger.tokens_of(ask.rates, units, ask.input), units end
  local tokens = largest_fit(gates, ask, rule, math.min(least or ask.cold, ask.cold), ask.cold)
  return tokens, Ledger.units_of(ask.rates, tokens, ask.input)
end

local function denial_at(account, gate, reason, needed, blocked)
  return {
    stop = true, customer = account.customer, entitlement = account.entitlement, plan = account.plan,
    reason = reason, needed = needed, blocked = blocked, money = gate.money, limit = gate.limit, used = gate.used,
    held = gate.held, granted = gate.granted, to = gate.to, restored_us = gate.restored_us,
    member = account.member, is_members = gate.is_members,
  }
end

-- At most one event a minute for each limit, or a client that retries in a loop would push billing events out.
local function announce_refusal(account, books, gate, needed, model)
  local is_announced = NOW_US - (gate.book.refused_us or 0) < REFUSAL_EVENT_GAP_US
  if is_announced and gate.book.refused then return end
  gate.book.refused, gate.book.refused_us = needed, is_announced and gate.book.refused_us or NOW_US
  if books.new then Ledger.rank(account, 0) end
  Ledger.save(books)
  if is_announced then return end
  if gate.money then
    Ledger.emit('cap-limit', account, 'reason', gate.reason, 'needed_nano', needed, 'limit_nano', gate.limit,
      'used_nano', gate.used, 'held_nano', gate.held, 'model', model or '')
  else
    Ledger.emit('meter-limit', account, 'needed', needed, 'limit', gate.limit, 'used', gate.used, 'held', gate.held,
      'model', model or '', 'member', gate.is_members and account.member or '')
  end
end

local function enter_period(account, books, from, to)
  local meter = books.meter
  if meter.to and meter.to <= Ledger.today() then
    Ledger.emit('meter-reset', account, 'used', Ledger.used(meter, meter.from, meter.to), 'day', from)
  end
  meter.from, meter.to = from, to
  if books.new then Ledger.rank(account, 0) end
end

-- Gives a denial; or nil, the hold's record and the books, with the hold not yet counted. `ask.dry` writes nothing.
function Ledger.admit(account, ask)
  local _, overdue = Ledger.expire_overdue()
  local rule, books = account.rule, Ledger.load(account)
  if account.new and not ask.dry then redis.call('HSET', books.key, 'plan', account.plan) end
  local from, to = Ledger.period(rule.reset, Ledger.today())
  if rule.rated_credit and ask.model then
    ask.rates = Ledger.look_up(Ledger.policy.rates, rule.rated_credit .. '\t' .. ask.model)
  end
  -- A model whose rates are all zero draws on no limit, so a spent one does not stop it. Caps still do.
  local is_free = ask.rates and Ledger.is_free(ask.rates) and (ask.value or 0) == 0
  local gates = {}
  if rule.mode == 'hard' and not is_free then gates[1] = limit_gate(books.meter, rule.limit, rule.reset, from, to) end
  local members_gate = books.member and not is_free and limit_gate(books.member, rule.per_member, rule.reset, from, to)
  if members_gate then gates[#gates + 1], members_gate.is_members = members_gate, true end
  gates[#gates + 1] = cap_gate('cap', books.spend, books.spend.cap)
  gates[#gates + 1] = cap_gate('deployment_cap', books.fleet, books.fleet.cap or Ledger.policy.cap)

  local last = gates[#gates]
  if last and last.money and not hold_cost(ask, rule, 0, 0) then return denial_at(account, last, 'unpriced') end
  local tokens, amount, predicted = choose_size(gates, ask, rule, books.meter.open)
  if not amount then return denial_at(account, gates[1] or {}, 'needs_exact') end
  local nano = hold_cost(ask, rule, tokens, amount)

  local spent = first_closed(gates, 'room', amount, nano)
  if spent then
    local needed = spent.money and nano or amount
    if not ask.dry then announce_refusal(account, books, spent, needed, ask.model) end
    return denial_at(account, spent, spent.reason, needed, false)
  end

  -- A call that states no largest size is taken at its hold, and so has nothing to add to the second test.
  local largest, largest_nano
  if ask.largest then
    local most_tokens, most_units = bound_size(ask, ask.largest)
    largest = math.max(most_units, amount)
    largest_nano = nano and math.max(hold_cost(ask, rule, most_tokens, largest, ask.largest_tariff), nano)
  end
  local share = account.plan and Ledger.policy.shares[account.plan] or 1
  local asker = ask.rank and #gates > 0
    and {rank = ask.rank, who = redis.sha1hex(account.customer):sub(1, 8), load = books.spend.open / share}
  local function claim(at, must_wait)
    return Ledger.claim(at, asker, at.money and nano or amount, at.money and largest_nano or largest, must_wait)
  end
  if asker then Ledger.leave_claimed(gates, asker) end
  local full = first_closed(gates, 'free', amount, nano)
  local gate = full or largest and Ledger.first_overshot(gates, largest, largest_nano)
  if gate then
    local reply = denial_at(account, gate, gate.reason, gate.money and nano or amount, true)
    reply.overdue, reply.could_overshoot = overdue, not full
    if not (full or ask.dry) then Ledger.note_overshoot_wait(account, ask.model) end
    if asker and ask.waits and claim(gate, true) then
      if books.new then Ledger.rank(account, 0) end
      Ledger.save(books)
    end
    return reply
  end
  if not ask.dry then
    enter_period(account, books, from, to)
    for _, passed in ipairs(gates) do
      passed.book.refused = nil
      if asker then claim(passed, false) end
    end
  end
  return nil, {
    customer = account.customer, entitlement = account.entitlement, amount = amount, nano = nano or 0,
    largest = largest, largest_nano = largest_nano, day = Ledger.today(), at_us = WALL_US, model = ask.model,
    line = ask.tariff, predicted = predicted, price = rule.price, overhead = rule.overhead,
    member = account.member, tags = account.tags,
    rates = ask.rates, tokens = ask.rates and tokens, input = ask.rates and ask.input,
  }, books
end
