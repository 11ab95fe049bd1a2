-- A circuit is a breaker with a rate controller: the state of one route, or of one kind of call on it.
-- The breaker stops calls when none gets through, and the controller slows them when only some do.
-- It uses no keys and no clock. A circuit has a breaker's fields, and `control`. For `limits`, see rate.lua.
-- Uses: breaker, rate

-- A circuit opens after a run of failures that chance would bring once in this many calls. It allows for much noise,
-- since the noise may just have risen.
local CIRCUIT_CHANCE, CIRCUIT_NOISE = 5e4, 0.25

-- Brings the circuit up to now. `answered_us` is when a call began that has just been answered.
local function circuit_advance(circuit, limits, now_us, answered_us)
  circuit.control = circuit.control or rate_new()
  local pause = breaker_close_if_due(circuit, now_us, answered_us)
  if pause and pause.failed_us then
    local blackout = {reason = pause.reason, ceiling = pause.ceiling, window_sum = pause.window_sum}
    blackout.until_s = (pause.probed_us or pause.until_us) / 1e6
    blackout.lasted_s = ((pause.gap_us and pause.failed_us or pause.until_us) - pause.since_us) / 1e6
    rate_resume(circuit.control, limits, blackout, now_us / 1e6)
  end
  if not (circuit.pause and circuit.control.rate) then rate_advance(circuit.control, limits, now_us / 1e6) end
end

-- Notes that a call leaves. Gives what the other functions need to know of it.
local function circuit_sent(circuit, limits, tokens, now_us)
  local call = breaker_sent(circuit, now_us)
  call.tokens = math.max(tokens, 1)
  call.is_sample = rate_sent(circuit.control, limits, call, now_us / 1e6) and not circuit.pause
  return call
end

-- Notes a failure that the circuit is blamed for. A fault (see breaker.lua) may also have: is_counted (it used quota),
-- is_certain (every call would meet it), until_us (the provider named the end), and is_load (slowing down may help).
local function circuit_failed(circuit, limits, call, fault, now_us)
  local control, now_s = circuit.control, now_us / 1e6
  if circuit.pause then
    control.wasted = control.wasted + 1
  elseif fault.is_load and not fault.until_us then
    rate_failed(control, limits, call, fault, now_s)
  end
  local needed = run_beyond_chance(math.max(control.noise, CIRCUIT_NOISE), CIRCUIT_CHANCE)
  if fault.until_us then
    if circuit.pause and circuit.pause.until_us > fault.until_us and not circuit.pause.probed_us then return end
    local pause = breaker_open(circuit, call, fault, now_us)
    pause.until_us, pause.failed_us, pause.gap_us = fault.until_us, now_us, fault.needs_probe and fault.gap_us or nil
  else
    breaker_failed(circuit, call, fault, fault.is_certain and 1 or needed, now_us)
  end
  local pause = circuit.pause
  if not (pause and pause.failed_us == now_us and control.cycle) then return end
  pause.ceiling = fault.is_load and fault.status == 429 and rate_ceiling(control, limits, now_s) or nil
  pause.window_sum = pause.ceiling and limits.window_sum
  -- If it is the window that is full, there is room again when the first of its calls leave it.
  local room_us = (control.cycle.at_s + limits.window_s + 0.2) * 1e6
  if pause.ceiling and pause.gap_us and room_us > now_us then pause.until_us = math.min(pause.until_us, room_us) end
end
