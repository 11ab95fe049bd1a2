-- How much longer than the provider's window the guard's must be. The provider counts a call some time after it left,
-- so two calls can arrive closer together than they were sent. That delay cannot be seen, but it is part of a call's
-- latency: the guard allows for the scatter in latency that the length of the answers does not explain.
-- state.delay is {calls, and running means of: output, latency, output2, latency2, product, size, size2}.
-- Uses: pacer_meter

local LONGEST_DELAY_US, DELAY_KNOWN_AFTER = 2.1e6, 12

local function delay_learn(state, output, latency_us, tokens, is_output_known)
  local seen = state.delay or {calls = 0}
  state.delay, seen.calls = seen, seen.calls + 1
  local function learn(name, value, over)
    seen[name] = (seen[name] or value) + (value - (seen[name] or value)) / math.min(seen.calls, over)
  end
  local latency_s = latency_us / 1e6
  for name, value in pairs({
    output = output, latency = latency_s, output2 = output ^ 2, latency2 = latency_s ^ 2, product = output * latency_s,
  }) do learn(name, value, 200) end
  learn('size', tokens, 2000)
  learn('size2', tokens ^ 2, 2000)

  local spread_us = LONGEST_DELAY_US
  if seen.calls >= DELAY_KNOWN_AFTER then
    local variance, of_output = seen.latency2 - seen.latency ^ 2, seen.output2 - seen.output ^ 2
    if of_output > 1e-6 then variance = variance - (seen.product - seen.output * seen.latency) ^ 2 / of_output end
    -- The width of an even spread with that variance, with a margin that shrinks as calls are seen.
    spread_us = math.min(math.sqrt(12 * math.max(variance, 0)) * (1.1 + 2 / math.sqrt(seen.calls)) * 1e6, spread_us)
  end
  -- Among many small calls, the early and the late ones mostly cancel out. This is four standard deviations of
  -- the rest.
  local call_us = meter_duration_ns(state, 'tpm', seen.size2 / math.max(seen.size, 1)) / 1000
  if pacer_limit(state, 'rpm') then call_us = math.max(call_us, meter_duration_ns(state, 'rpm', 1) / 1000) end
  -- A caller that reports no output leaves all the scatter unexplained. It is put down to delay only after a refusal.
  local is_measured = is_output_known or state.control.refused > 0 or state.paused_us
  state.delay_us = is_measured and math.min(spread_us, 2.3 * math.sqrt(spread_us * call_us)) or 0
end
