-- The circuit breaker, which every scope uses (see blame.lua). It uses no keys and no clock.
-- It opens after a run of failures, and then lets only probes through, at growing gaps. A probe that is answered
-- closes it. So does one that is not refused within a moment, because an answer can take minutes.
-- A breaker is {marks, sent (the number of its last call), passed (the number of the last before it closed), pause}.
-- It is open while it has a pause:
--   reason, detail, status   of the last failure
--   since_us, until_us       when it opened, and when the next probe is due
--   failed_us                when it was last confirmed, by a failed probe or by a fault that needs none
--   gap_us                   between probes; absent if the pause simply ends
--   probed_us, verdict_us    when the probe left, and how long a refusal of it could take
-- A call is {number, at_us}. A fault is {reason, detail, status, gap_us (the first), longest_gap_us}.
-- One that `is_doubtful` joins a run of failures, but does not open the breaker.
-- Uses: marks

local GAP_GROWTH = 1.5
local SHORTEST_VERDICT_US, LONGEST_VERDICT_US = 250e3, 30e6

-- How many failures in a row would come by chance only once in `calls` calls, if this share fails at random.
local function run_beyond_chance(share, calls)
  return math.ceil(math.log(calls) / -math.log(math.min(math.max(share, 0.02), 0.9)))
end

local function breaker_open(breaker, call, fault, now_us)
  local pause = breaker.pause or {}
  pause.since_us = pause.since_us or now_us
  pause.reason, pause.detail, pause.status = fault.reason, fault.detail, fault.status
  pause.gap_us, pause.until_us, pause.probed_us = fault.gap_us, now_us + fault.gap_us, nil
  pause.verdict_us = math.min(math.max(2 * (now_us - call.at_us), SHORTEST_VERDICT_US), LONGEST_VERDICT_US)
  breaker.pause = pause
  return pause
end

-- Whether the call left after the breaker's last news. Those that were already on their way say nothing new.
local function breaker_is_probe(breaker, call)
  local pause = breaker.pause
  return pause ~= nil and call.at_us > (pause.failed_us or pause.since_us or 0)
end

-- Counts a failure, and opens the breaker if it makes a run of `needed`. A call with no number only counts as a probe.
local function breaker_failed(breaker, call, fault, needed, now_us)
  local pause = breaker.pause
  if pause and pause.gap_us and breaker_is_probe(breaker, call) then
    local gap_us = math.min(math.max(GAP_GROWTH * pause.gap_us, fault.gap_us), fault.longest_gap_us)
    breaker_open(breaker, call, fault, now_us)
    pause.gap_us, pause.until_us, pause.failed_us = gap_us, now_us + gap_us, now_us
  elseif not pause then
    breaker.marks = breaker.marks or marks_new()
    if call.number then marks_add(breaker.marks, call.number) end
    local run = call.number and not fault.is_doubtful and marks_run(breaker.marks, breaker.passed or 0, call.number)
    if needed <= 1 or run and run >= needed then
      breaker_open(breaker, call, fault, now_us).failed_us = needed <= 1 and now_us or nil
    end
  end
end

-- Notes that a call leaves, and gives it its number. If a probe is due, this call is it.
local function breaker_sent(breaker, now_us)
  local pause = breaker.pause
  if pause and pause.gap_us and pause.until_us <= now_us then
    pause.probed_us, pause.until_us = now_us, now_us + pause.verdict_us
  end
  breaker.sent = (breaker.sent or 0) + 1
  return {number = breaker.sent, at_us = now_us}
end

-- Closes the breaker if its pause is over, or if the call that began at `answered_us` shows that it can be.
-- Gives the pause that has ended, if one has.
local function breaker_close_if_due(breaker, now_us, answered_us)
  local pause = breaker.pause
  if not pause then return end
  local is_over = pause.until_us <= now_us and (pause.probed_us or not pause.gap_us)
  if is_over or answered_us and pause.gap_us and breaker_is_probe(breaker, {at_us = answered_us}) then
    breaker.pause, breaker.passed = nil, breaker.sent
    return pause
  end
end
