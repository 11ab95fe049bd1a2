-- Periods. A day is a number: local days since 1970-01-01. A period runs from one day up to, not including, another.
-- Uses: policy
Ledger.FOREVER = 1e6

-- policy.zone lists the zone's offsets from UTC, as 8-byte pairs of (since, offset) in seconds.
function Ledger.today()
  if not Ledger.day then
    local zone, now = Ledger.policy.zone, WALL_US / 1e6
    local low, high = 0, #zone / 8 - 1
    while low < high do
      local middle = math.ceil((low + high) / 2)
      if struct.unpack('>I4', zone, middle * 8 + 1) <= now then low = middle else high = middle - 1 end
    end
    Ledger.day = math.floor((now + struct.unpack('>i4', zone, low * 8 + 5)) / 86400)
  end
  return Ledger.day
end

-- Months count from March 1968, which puts each leap day at the end of a year. Right until February 2100.
local function month_start(month)
  return math.floor(math.floor(month / 12) * 365.25) + math.floor(month % 12 * 30.6 + 0.5) - 671
end

local function reset_day(month, nth)
  return math.min(month_start(month) + nth, month_start(month + 1)) - 1
end

-- `reset` is 'daily', 'weekly', 'never', or a day of the month.
function Ledger.period(reset, day)
  if reset == 'never' then return 0, Ledger.FOREVER end
  if reset == 'daily' then return day, day + 1 end
  if reset == 'weekly' then
    local monday = day - (day + 3) % 7
    return monday, monday + 7
  end
  local last = Ledger.last_month
  if last and last[1] == reset and last[2] == day then return last[3], last[4] end
  local month = math.floor((day + 671) / 30.4375) + 1
  local from, to = reset_day(month, reset), nil
  for _ = 1, 3 do
    if from <= day then break end
    month = month - 1
    from, to = reset_day(month, reset), from
  end
  to = to or reset_day(month + 1, reset)
  Ledger.last_month = {reset, day, from, to}
  return from, to
end
