-- What the pacer is doing for one quota.
-- Keys:      see lib/
-- Arguments: quota, file (shown until a process has paced this model), kinds (how many to list)
-- Reply:     the fields of PacerView in control.py, with times in microseconds and money in nano-USD
-- Uses: pacer_kind, full
write_though_full()
local state = pacer_load(A.quota)
local known = state.file_seen_us ~= nil
state.file = state.file or A.file
route_advance(state)
local stopped, until_us = pacer_stopped(state)
local pause, avoid = state.pause, state.avoid.pause
if not stopped and pause then stopped, until_us = pause.reason, NOW_US end
-- A breaker that has only just opened may close at its first probe.
if pause and stopped == pause.reason and pause.gap_us and not pause.failed_us then stopped = nil end
local learned = false
for name, entry in pairs(state.learned) do
  learned = learned or entry.until_us > NOW_US and pacer_limit(state, name) == entry.value
end
local kinds = {}
for _, name in ipairs(redis.call('ZREVRANGEBYSCORE', kind_index(state), '+inf', NOW_US - 120e6, 'LIMIT', 0, A.kinds)) do
  local kind = kind_open(state, state, name)
  local gap_us = kind.pause and math.max(kind.pause.gap_us or 0, kind.pause.until_us - NOW_US)
    or kind.control.rate and kind.control.size / kind.control.rate * 1e6
  if gap_us then kinds[#kinds + 1] = {kind = name, detail = kind.detail, gap_s = gap_us / 1e6} end
end
local factor, is_found = route_factor(state), not pacer_limit(state, 'tpm')
local run = state.unanswered or {}
local reply = {
  now_us = NOW_US,
  kinds = kinds,
  tpm = pacer_tpm(state),
  rpm = pacer_limit(state, 'rpm'),
  rpd = pacer_limit(state, 'rpd'),
  spend_nano = pacer_limit(state, 'spend'),
  window_us = state.file.window_us,
  source = is_found and 'auto' or learned and 'provider' or next(state.override) and 'operator' or 'file',
  factor = factor,
  slowed_by = factor < 1 and state.control.reason or nil,
  random_share = rate_seen_noise(state.control),
  avoided_for = avoid and avoid.failed_us and avoid.until_us > NOW_US - 40e6 and avoid.reason or nil,
  paused_for = stopped,
  pause_detail = state.paused or stopped and pause and pause.reason == stopped and pause.detail or nil,
  resumes_in_us = stopped and not state.paused and until_us - NOW_US or nil,
  bound_by = state.bound and state.bound.until_us > NOW_US - 2e6 and state.bound.reason or nil,
  window_tokens = known and meter_started(state, 'tpm') or 0,
  calls_today = state.day_end_us > NOW_US and state.day_calls or 0,
  answered_us = state.answered_us,
  unanswered = {
    for_s = (NOW_US - (run.since_us or NOW_US)) / 1e6, open = math.max((run.calls or 0) - (run.failed or 0), 0),
    failed = run.last_us and NOW_US - run.last_us < LULL_US and run.failed or 0, reason = run.reason,
    slowest_s = state.slowest_us and state.slowest_us / 1e6,
  },
  mean_tokens = state.means.tokens,
  likely_output = state.means.output or COLD_OUTPUT,
  mean_output = state.means.output,
  mean_latency_us = state.means.latency_us,
}
if known then pacer_save(state) end
return reply
