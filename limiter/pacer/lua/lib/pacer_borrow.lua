-- A small interactive call need not wait for the timestamp. It starts at once, and the calls after it start later.
-- meter.borrowed is {next_us, rate (of recent borrowing, for each microsecond), at_us}.
-- Uses: pacer_meter

-- Borrowing may take this share of the pace, with a burst of this long at the full pace. The rest is paced as usual, so
-- that large interactive calls get their turn too.
local BORROW_SHARE, BORROW_BURST_US = 0.5, 1e6
local BORROW_LARGEST, BORROW_FLOOR, BORROW_REMEMBERED_US = 0.02, 0.005, 3600e6

local function borrow_rate(state, name)
  local borrowed = state.meters[name].borrowed
  return borrowed.rate * math.exp((borrowed.at_us - NOW_US) / (meter_span_us(state, name) / 4))
end

local function is_small(state, tokens)
  return tokens <= BORROW_LARGEST * pacer_tpm(state)
end

local function may_borrow(state, name)
  local borrowed = state.meters[name].borrowed
  return not borrowed or borrowed.next_us <= NOW_US
end

-- The window's sum has calls that are booked for a moment later, when there will be more room. Can this one go now,
-- and each of those still go at its time?
local function fits_before_booked(state, name, amount, limit)
  local meter, buckets, amounts, later = state.meters[name], {}, {}, 0
  meter_walk(meter_key(state, name), math.floor(NOW_US / meter.step_us) + 1, meter.head, function(bucket, booked)
    buckets[#buckets + 1], amounts[#amounts + 1], later = bucket, booked, later + booked
  end)
  local fits = meter_room_at(state, name, amount - later, limit) <= NOW_US
  for i, bucket in ipairs(buckets) do
    later = later - amounts[i]
    fits = fits and meter_room_at(state, name, amount - later, limit) <= bucket * meter.step_us
  end
  return fits
end

-- Counts a small interactive call as demand, whether or not it `borrows`.
local function borrow_note(state, name, amount, borrows)
  local meter = state.meters[name]
  meter.borrowed = meter.borrowed or {next_us = 0, rate = 0, at_us = NOW_US}
  local borrowed = meter.borrowed
  borrowed.rate, borrowed.at_us = borrow_rate(state, name) + amount / (meter_span_us(state, name) / 4), NOW_US
  if borrows then
    local from_us = math.max(borrowed.next_us, NOW_US - BORROW_BURST_US / BORROW_SHARE)
    borrowed.next_us = from_us + meter_duration_ns(state, name, amount) / 1000 / BORROW_SHARE
  end
end

-- The room that a call of a lower lane must leave in the window. After a large one, it is long until more comes free.
local function borrow_reserve(state, name, amount)
  local borrowed = state.meters[name].borrowed
  if not borrowed or NOW_US - borrowed.at_us > BORROW_REMEMBERED_US then return 0 end
  local until_free_us = math.min(1e6 + meter_duration_ns(state, name, amount) / 500, meter_span_us(state, name))
  return BORROW_FLOOR * (pacer_limit(state, name) or pacer_tpm(state)) + borrow_rate(state, name) * until_free_us
end
