-- The one decision behind reserve, check and allow: does an amount fit the limit, the grants and both caps?
-- A gate is {reason, book, limit, used, held, room, free, from, to}: `room` ignores open holds, and `free` counts them.
-- Uses: policy, calendar, events, meters, holds, money, overshoot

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

local function limit_gate(meter, rule, from, to)
  local limit = Ledger.limit(meter, rule)
  if not limit or rule.mode ~= 'hard' then return end
  local used, room = Ledger.plan_room(meter, limit, from, to)
  local held, granted = Ledger.sum(meter.held, from, to), Ledger.granted(meter, NOW_US)
  local owed = granted > 0 and math.min(granted, owed_to_grants(meter, limit, rule.reset, from)) or 0
  return {
    reason = 'limit', book = meter, limit = limit, used = used, held = held, granted = granted, from = from, to = to,
    room = room + granted, free = room + granted - held - owed,
    restored_us = limit < (rule.limit or math.huge) and meter.override.until_us or nil,
  }
end

local function cap_gate(reason, purse, cap)
  if not cap then return end
  local from, to = Ledger.period(cap.reset, Ledger.today())
  local used, held = Ledger.used(purse, from, to), Ledger.sum(purse.held, from, to)
  return {
    reason = reason, book = purse, money = true, limit = cap.nano, used = used, held = held, from = from, to = to,
    room = cap.nano - used, free = cap.nano - used - held,
  }
end

local function hold_cost(ask, rule, amount, tariff)
  local by_tariff, by_unit = Ledger.tariff_cost(tariff or ask.tariff, amount), Ledger.unit_cost(rule.overhead, amount)
  -- Unless the call's usage will be priced, settle may charge either figure.
  if by_tariff and by_unit and ask.either_cost then return math.max(by_tariff, by_unit) end
  return by_tariff or by_unit
end

-- The first gate whose `space` ('room' or 'free') is too small. A hold of nothing needs some room too.
local function first_closed(gates, space, amount, nano)
  for _, gate in ipairs(gates) do
    if math.max(1, gate.money and nano or amount) > gate[space] then return gate end
  end
end

-- The largest amount from `low` to `high` that would fit with no holds open, or else `low`.
local function largest_fit(gates, ask, rule, low, high)
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if first_closed(gates, 'room', middle, hold_cost(ask, rule, middle)) then high = middle - 1 else low = middle end
  end
  return low
end

-- A refused call teaches nothing, so a prediction that no reset could make room for would refuse every call for good.
local function never_fits(gates, ask, rule, amount)
  for _, gate in ipairs(gates) do
    if (gate.money and hold_cost(ask, rule, amount) or amount) > math.max(gate.limit, gate.room) then return true end
  end
end

local function choose_amount(gates, ask, rule, open)
  if rule.strict then return ask.strict_value end
  if ask.value then return ask.value end
  local least = ask.at_least
  if ask.prediction then
    local amount, trusted = ask.prediction(open)
    if not (ask.cold and never_fits(gates, ask, rule, amount)) then
      if trusted or not ask.cold or ask.cold <= amount then return amount, true end
      least = amount
    end
  end
  if not ask.cold then return math.min(rule.increment, ask.largest or math.huge) end
  return largest_fit(gates, ask, rule, math.min(least or ask.cold, ask.cold), ask.cold)
end

local function denial_at(account, gate, reason, needed, blocked)
  return {
    stop = true, customer = account.customer, entitlement = account.entitlement, plan = account.plan,
    reason = reason, needed = needed, blocked = blocked, money = gate.money, limit = gate.limit, used = gate.used,
    held = gate.held, granted = gate.granted, to = gate.to, restored_us = gate.restored_us,
  }
end

-- At most one event a minute for each limit, or a client that retries in a loop would push billing events out.
local function announce_refusal(account, books, gate, needed, model)
  if NOW_US - (gate.book.refused_us or 0) < REFUSAL_EVENT_GAP_US then return end
  gate.book.refused_us = NOW_US
  if books.new then Ledger.rank(account, 0) end
  Ledger.save(books)
  if gate.money then
    Ledger.emit('cap-limit', account, 'reason', gate.reason, 'needed_nano', needed, 'limit_nano', gate.limit,
      'used_nano', gate.used, 'held_nano', gate.held, 'model', model or '')
  else
    Ledger.emit('meter-limit', account, 'needed', needed, 'limit', gate.limit, 'used', gate.used, 'held', gate.held,
      'model', model or '')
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
  local rule, books = account.rule, Ledger.load(account.customer, account.entitlement)
  if account.new and not ask.dry then redis.call('HSET', books.key, 'plan', account.plan) end
  local from, to = Ledger.period(rule.reset, Ledger.today())
  local gates = {}
  gates[#gates + 1] = limit_gate(books.meter, rule, from, to)
  gates[#gates + 1] = cap_gate('cap', books.purse, books.purse.cap)
  gates[#gates + 1] = cap_gate('deployment_cap', books.fleet, books.fleet.cap or Ledger.policy.cap)

  local last = gates[#gates]
  if last and last.money and not hold_cost(ask, rule, 0) then return denial_at(account, last, 'unpriced') end
  local amount, predicted = choose_amount(gates, ask, rule, books.meter.open)
  if not amount then return denial_at(account, gates[1], 'needs_exact') end
  local nano = hold_cost(ask, rule, amount)

  local spent = first_closed(gates, 'room', amount, nano)
  if spent then
    local needed = spent.money and nano or amount
    if not ask.dry then announce_refusal(account, books, spent, needed, ask.model) end
    return denial_at(account, spent, spent.reason, needed, false)
  end

  -- A call that states no largest size is taken at its hold, and so has nothing to add to the second test.
  local largest = ask.largest and math.max(ask.largest, amount)
  local largest_nano = largest and nano and math.max(hold_cost(ask, rule, largest, ask.largest_tariff), nano)
  local full = first_closed(gates, 'free', amount, nano)
  local gate = full or largest and Ledger.first_overshot(gates, largest, largest_nano)
  if gate then
    local reply = denial_at(account, gate, gate.reason, gate.money and nano or amount, true)
    reply.overdue, reply.could_overshoot = overdue, not full
    if not (full or ask.dry) then Ledger.note_overshoot_wait(account, ask.model) end
    return reply
  end
  if not ask.dry then enter_period(account, books, from, to) end
  return nil, {
    customer = account.customer, entitlement = account.entitlement, amount = amount, nano = nano or 0,
    largest = largest, largest_nano = largest_nano, day = Ledger.today(), at_us = NOW_US, model = ask.model,
    line = ask.tariff, predicted = predicted, price = rule.price, overhead = rule.overhead,
  }, books
end
