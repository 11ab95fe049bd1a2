-- What the pacer is doing for one quota.
-- Keys:      see lib/
-- Arguments: quota, file (shown until a process has paced this model), kinds (how many to list)
-- Reply:     the fields of PacerView in control.py, with times in microseconds and money in nano-USD
-- Uses: pacer_meter, pacer_kind
local state = pacer_load(A.quota)
local known = state.file_seen_us ~= nil
state.file = state.file or A.file
local stopped, until_us = pacer_stopped(state)
local pause = state.pause
if not stopped and pause and pause.probe_us and not pause.probed then stopped, until_us = pause.reason, NOW_US end
local learned = false
for name, entry in pairs(state.learned) do
  learned = learned or entry.until_us > NOW_US and pacer_limit(state, name) == entry.value
end
local window_tokens = 0
if known then
  -- The window also has calls that are booked but have yet to start.
  local meter = meter_open(state, 'tpm')
  window_tokens = meter.sum
  meter_walk(meter_key(state, 'tpm'), math.floor(NOW_US / meter.step_us) + 1, meter.head, function(_, booked)
    window_tokens = window_tokens - booked
  end)
end
local kinds = {}
for _, name in ipairs(redis.call('ZREVRANGEBYSCORE', kind_index(state), '+inf', NOW_US - 120e6, 'LIMIT', 0, A.kinds)) do
  local kind = kind_read(state, name)
  if kind then kinds[#kinds + 1] = {kind = name, detail = kind.detail or kind.reason, gap_s = kind.gap_us / 1e6} end
end
local reply = {
  now_us = NOW_US,
  kinds = kinds,
  tpm = pacer_limit(state, 'tpm'),
  rpm = pacer_limit(state, 'rpm'),
  rpd = pacer_limit(state, 'rpd'),
  spend_nano = pacer_limit(state, 'spend'),
  window_us = state.file.window_us,
  source = learned and 'provider' or next(state.override) and 'operator' or 'file',
  factor = pacer_factor(state),
  slowed_by = state.cut and state.cut.reason,
  paused_for = stopped,
  pause_detail = state.paused or stopped and pause and pause.reason == stopped and pause.detail or nil,
  resumes_in_us = stopped and not state.paused and until_us - NOW_US or nil,
  bound_by = state.bound and state.bound.until_us > NOW_US - 2e6 and state.bound.reason or nil,
  window_tokens = window_tokens,
  calls_today = state.day_end_us > NOW_US and state.day_calls or 0,
  answered_us = state.answered_us,
  mean_tokens = state.means.tokens,
  mean_output = state.means.output,
  mean_latency_us = state.means.latency_us,
}
if known then pacer_save(state) end
return reply
