-- The rate controller: how fast to send when the provider takes less than the stated quota, or none is stated.
-- It uses no keys and no clock, so a simulation can drive it. Times are in seconds, and rates in tokens a second.
--
-- A refused call gives its tokens back, so the calls after it go a little sooner. If refusals fall at random, that
-- makes up for them. At a ceiling it only brings more of them, and that is the alarm: the rate is cut to just under
-- what the provider accepted. If alarms go on, a deeper cut is tried. Should that leave the refused share as it was,
-- the refusals are random, and all the cuts are undone. After a rest the rate rises again, until the next alarm.
--
-- `limits` is {stated (a rate, or math.huge), window_s, window_sum (the tokens in the guard's window, if it has one)}.
-- A call is {number, at_us, tokens, is_sample}. The controller is:
--   rate, reason   the rate in force, if below the stated one, and the refusal that caused it
--   has_window, window_cap   whether the provider has been seen to count over the quota's window, and the highest
--                  mean rate that it takes in one
--   noise, samples the share that is refused at random, and the weight of the calls that it was learned from
--   owed, drain_s  tokens that are yet to be given back; a wait that lets the provider catch up after a cut
--   marks, sent, refused, size, accepted   its calls: which failed, two counts, the mean size, and see accepted.lua
--   set_s, set_noise, cut_after, refused_since   when the rate was last set, the noise then, the last call booked by
--                  then, and the refusals after that call
--   rest_until_s, wasted   when the rate may rise again, and the refusals beyond the noise that the rest makes up for
--   rise           while the rate rises: {from (the rate), growth (a second), at_s}
--   rose_from      the rate from which the last rise that met an alarm began
--   series         while alarms keep coming: {rate, noise (both from before), sent, refused (the counts then), at_s,
--                  trial}
--   began_s, cycle when the last lull ended, and since that or the last blackout: {at_s, tokens}
--   window_seen    {at_s, sum} at a recent alarm
-- Uses: marks, accepted

local RATE = {
  -- With no stated quota it starts at a million tokens a minute, and doubles every nine seconds.
  first = 1e6 / 60, first_growth = 0.08,
  -- The noise that is assumed at first, and how many calls it is learned over.
  first_noise = 0.15, first_samples = 10, least_samples = 40, most_samples = 300, least_noise = 0.02,
  -- Giving back may raise the refused share by this much of the rest. The alarm listens for a rise of `suspected`.
  give_back = 0.25, most_given_back = 0.75, suspected = 0.27,
  -- The evidence for an alarm. It takes the least where one is expected, and more where the noise is in doubt.
  alarm_rising = 5, alarm_resting = 6, alarm_at_quota = 12, alarm_by_noise = 6,
  -- A cut goes this far under the estimate, and further with noise, which could be hiding a ceiling.
  margin = 0.015, window_margin = 0.005, margin_by_noise = 0.09, deepest_cut = 0.25, least_in_doubt = 0.3,
  -- The estimate is the rate over ten seconds, or most of that over the short span if that is higher.
  short_span_s = 3, short_span_share = 0.9,
  -- What is sent during a series is spread over at least this time, so that one burst does not pass for a backlog.
  offered_span_s = 6,
  -- After a cut, the calls that are already booked still go. Then there is a short gap.
  booked_ahead_s = 0.45, drain_s = 0.2,
  -- Alarms belong to one series while they come within this many calls. A trial follows once it has lasted so long.
  series_calls = 120, trial_after = 36, trial_excess = 0.08, trial_cut = 0.75, trial_calls = 28, trial_s = 1.5,
  -- A rest lasts until the wasted calls are one in this many. A stated quota is seldom raised, so it can rest longer.
  least_rest_s = 7, calls_per_waste = 60, longest_rest_s = 18, calls_per_waste_stated = 110, longest_rest_stated_s = 60,
  -- After a change by more than this share the estimate is rough, so the rest is short.
  rough_change = 0.3, rough_rest_s = 3.5,
  growth = 0.006, growth_gain = 0.013, most_growth = 0.06,
}

local function rate_new()
  return {
    noise = RATE.first_noise, samples = RATE.first_samples, owed = 0, drain_s = 0, wasted = 0, rest_until_s = 0,
    marks = marks_new(), sent = 0, refused = 0, accepted = {steps = {}, step = 0},
    set_s = 0, cut_after = 0, refused_since = 0,
  }
end

local function rate_in_force(control, limits)
  return math.min(control.rate or math.huge, limits.stated)
end

-- Sets the rate, and starts afresh: earlier refusals say nothing of this one.
local function rate_set(control, limits, now_s, rate, is_rough)
  local is_stated = limits.stated < math.huge
  local calls = control.wasted * (is_stated and RATE.calls_per_waste_stated or RATE.calls_per_waste)
  local longest_s = is_stated and RATE.longest_rest_stated_s or RATE.longest_rest_s
  local rest_s = math.min(math.max(calls * control.size / rate, RATE.least_rest_s), longest_s)
  control.rate, control.rise = rate < limits.stated and rate or nil, nil
  control.rest_until_s = now_s + (is_rough and RATE.rough_rest_s or rest_s)
  control.set_noise = control.noise
  control.set_s, control.cut_after, control.refused_since, control.owed = now_s, control.sent, 0, 0
end

-- Cuts the rate to just under an estimate of the ceiling. Unless an `earlier` estimate agrees, the rest is short.
local function rate_cut(control, limits, now_s, ceiling, earlier)
  local rate = rate_in_force(control, limits)
  local under = ceiling * (1 - RATE.margin - RATE.margin_by_noise * control.noise)
  rate = math.max(math.min(under, rate), RATE.deepest_cut * rate, 1)
  rate_set(control, limits, now_s, rate, not earlier or math.abs(rate / earlier - 1) > RATE.rough_change)
end

-- Lets time pass. After a rest the rate rises, slowly at first.
local function rate_advance(control, limits, now_s)
  if not control.rate and limits.stated == math.huge then
    control.rate, control.rise = RATE.first, {growth = RATE.first_growth, at_s = now_s}
  end
  if not control.rate or now_s < control.rest_until_s or control.series and control.series.trial then return end
  local rise = control.rise or {from = control.rate, growth = RATE.growth, at_s = control.rest_until_s}
  local passed_s = now_s - rise.at_s
  control.rise, control.window_cap, control.wasted, rise.at_s = rise, nil, 0, now_s
  if limits.stated == math.huge then
    -- Nothing else would stop the rise, so it must be in use.
    local is_used = accepted_rate(control.accepted, now_s, RATE.short_span_s) > control.rate / 2
    passed_s = is_used and math.min(passed_s, RATE.short_span_s) or 0
  end
  rise.growth = math.max(rise.growth, math.min(rise.growth + RATE.growth_gain * passed_s, RATE.most_growth))
  control.rate = control.rate * math.exp(math.min(rise.growth * passed_s, 50))
  if control.rate >= limits.stated then control.rate, control.rise = nil, nil end
end

-- For a call that is being booked: the tokens for which it takes up time, and any wait that is to follow it.
local function rate_take(control, tokens)
  local share = math.min(control.noise + (1 - control.noise) * RATE.give_back, RATE.most_given_back)
  local given_back, drain_s = math.min(control.owed, share * tokens), control.drain_s
  control.owed, control.drain_s = control.owed - given_back, 0
  return tokens - given_back, drain_s
end

-- Counts tokens as accepted. A refusal or a correction takes some back.
local function rate_count(control, at_s, tokens)
  accepted_add(control.accepted, at_s, tokens)
  if control.cycle then control.cycle.tokens = control.cycle.tokens + tokens end
end

-- Ends a trial once it has had enough calls. If they were refused much as before, the whole series is undone.
local function rate_judge_trial(control, limits, now_s)
  local series, calls = control.series, control.sent - control.cut_after
  local trial = series.trial
  if calls < RATE.trial_calls or now_s - trial.at_s < RATE.trial_s then return end
  local share = control.refused_since / calls
  series.trial, series.sent, series.refused = nil, control.sent, control.refused
  if share - series.noise > math.max(0.4 * (trial.share - series.noise), 0.04) then
    control.noise, control.samples = (share + trial.share) / 2, RATE.least_samples
    control.series, control.wasted, trial.rate = nil, 0, series.rate
  end
  rate_set(control, limits, now_s, trial.rate, true)
end

-- Notes that a call leaves. Gives whether it is a sample of the noise.
-- Only a call that follows no refusal is one, or a ceiling would come to pass for noise.
local function rate_sent(control, limits, call, now_s)
  if now_s - control.accepted.step * ACCEPTED_STEP_S > limits.window_s or not control.cycle then
    control.cycle, control.began_s = {at_s = now_s, tokens = 0}, now_s
  end
  if now_s < control.set_s + RATE.booked_ahead_s then control.cut_after = call.number end
  control.sent, control.size = call.number, (control.size or call.tokens) * 0.98 + call.tokens * 0.02
  rate_count(control, now_s, call.tokens)
  local is_trial = control.series and control.series.trial
  local is_sample = control.owed == 0 and call.number > control.cut_after
    and not (is_trial or control.rise and control.rise.from)
  if control.samples > RATE.least_samples then control.samples = control.samples * (1 - 1 / RATE.most_samples) end
  if is_sample then
    control.samples = control.samples + 1
    control.noise = control.noise * (1 - 1 / control.samples)
  end
  if is_trial then rate_judge_trial(control, limits, now_s) end
  return is_sample
end

-- Takes the mean rate over the window for the provider's ceiling. The guard then keeps to it exactly.
local function rate_cap_window(control, limits, now_s, mean)
  rate_set(control, limits, now_s, math.max(mean * (1 - RATE.window_margin), 1))
  control.window_cap, control.has_window, control.series = mean, true, nil
  local windows = limits.stated < math.huge and 2 or 0.5
  control.rest_until_s = math.max(control.rest_until_s, now_s + windows * limits.window_s)
end

-- A provider that counts over the quota's whole window takes only what leaves that window. After uneven sending this
-- can be far under its ceiling, and the sign is that the window's sum stays level. That sum is then the ceiling.
local function rate_follow_window(control, limits, now_s)
  local seen, sum = control.window_seen, limits.window_sum
  local age_s = seen and now_s - seen.at_s or math.huge
  if not sum or age_s < 2 or now_s - control.began_s < limits.window_s then return false end
  control.window_seen = {at_s = now_s, sum = sum}
  local lately, mean = accepted_rate(control.accepted, now_s, RATE.short_span_s), sum / limits.guard_s
  if age_s > 12 or lately == 0 or lately > 0.8 * mean or math.abs(sum - seen.sum) > 0.3 * (mean - lately) * age_s then
    return false
  end
  rate_cap_window(control, limits, now_s, mean)
  return true
end

-- What the provider was taking when it refused. A few large calls say too little, so those go by the whole window.
local function rate_ceiling(control, limits, now_s)
  local busy_share = math.min((now_s - control.began_s + ACCEPTED_STEP_S) / RATE.short_span_s, 1)
  local lately = accepted_rate(control.accepted, now_s, RATE.short_span_s) / busy_share
  local ceiling = math.max(accepted_rate(control.accepted, now_s, ACCEPTED_SPAN_S), lately * RATE.short_span_share)
  local is_sparse = limits.window_sum and ceiling < 1.5 * control.size and now_s - control.began_s > limits.window_s
  return is_sparse and math.max(limits.window_sum / limits.guard_s, ceiling / 2) or ceiling
end

-- An alarm that `is_doubtful` may come of bad tasks alone, which no cut would help. So the estimate then has a floor.
local function rate_alarm(control, limits, now_s, is_doubtful)
  local rate, ceiling = rate_in_force(control, limits), rate_ceiling(control, limits, now_s)
  local series, rise = control.series, control.rise
  if control.has_window and rise then
    return rate_cap_window(control, limits, now_s, limits.window_sum / limits.guard_s)
  end
  control.has_window, control.window_cap = nil, nil
  if rise or not control.rate then control.rose_from = rise and rise.from end
  if not series or control.sent - control.cut_after > RATE.series_calls then
    -- A rise overshoots, so undoing the series must not go back to its end. A rate that is hardly used has not risen.
    local has_overshot = rise and ceiling > RATE.deepest_cut * rate
    series = {rate = has_overshot and math.min(ceiling, rate) or rate, noise = control.noise, at_s = now_s}
    control.series, series.sent, series.refused = series, control.sent, control.refused
  end
  -- A few bad tasks among few calls must not slow a quota that is hardly used.
  local offered = (control.sent - series.sent) * control.size / math.max(now_s - series.at_s, RATE.offered_span_s)
  if math.max(ceiling, offered) < RATE.deepest_cut * rate then return rate_set(control, limits, now_s, rate) end
  if rate_follow_window(control, limits, now_s) then return end
  if is_doubtful then ceiling = math.max(ceiling, RATE.least_in_doubt * math.min(limits.stated, RATE.first)) end
  rate_cut(control, limits, now_s, ceiling, control.rose_from)
  control.drain_s = RATE.drain_s
  local calls = control.sent - series.sent
  local share = (control.refused - series.refused) / math.max(calls, 1)
  if calls >= RATE.trial_after and share > series.noise + RATE.trial_excess then
    local lately = accepted_rate(control.accepted, now_s, RATE.short_span_s)
    series.trial = {at_s = now_s, share = share, rate = control.rate}
    control.rate = math.max(math.min(control.rate, lately) * RATE.trial_cut, control.rate / 2, 1)
  end
end

-- The noise, once failures have been seen to fall among other calls. Until then it is only an assumption.
local function rate_seen_noise(control)
  return control.marks.text:find(FAILED .. PASSED, 1, true) and control.noise or 0
end

-- Notes a failed call. If it used no quota, `rate_count` must have taken its tokens back.
local function rate_failed(control, limits, call, fault, now_s)
  -- A controller that an operator has reset has yet to send a call of its own.
  if not control.cycle then return end
  local noise = control.noise
  control.refused = control.refused + 1
  if call.is_sample then control.noise = math.min(noise + 1 / control.samples, 1) end
  if call.number <= control.cut_after then
    control.wasted = control.wasted + 1 - noise
    return
  end
  marks_add(control.marks, call.number)
  control.refused_since = control.refused_since + 1
  if not fault.is_counted then control.owed = control.owed + call.tokens end
  if control.series and control.series.trial then return end
  -- Just under a ceiling the larger calls are refused. If that were taken for noise, it would go on.
  local usual = control.rate and math.min(noise, (control.set_noise or 1) * 1.2) or noise
  usual = math.min(math.max(usual, RATE.least_noise), 0.9)
  local suspected = usual + (1 - usual) * RATE.suspected
  local evidence = marks_evidence(control.marks, control.cut_after, call.number, usual, suspected)
  local needed = control.rise and RATE.alarm_rising + RATE.alarm_by_noise * noise
    or control.rate and RATE.alarm_resting or RATE.alarm_at_quota
  if evidence > needed then
    control.wasted, control.reason = control.wasted + evidence / math.log(suspected / usual) * (1 - noise), fault.reason
    rate_alarm(control, limits, now_s, fault.is_doubtful)
  end
end

-- Goes on after a blackout: {lasted_s (until its last refusal), until_s (its end), reason, and if it was of 429s, the
-- ceiling and the window_sum at that refusal}.
-- An outage says nothing of the ceiling, so the cuts that led up to it are undone. But a window that is full brings a
-- blackout of 429s too. That is told by its being short, or by its ending one window after the calls began.
local function rate_resume(control, limits, blackout, now_s)
  local series, cycle = control.series, control.cycle
  if not cycle then return end
  if series then control.rate, control.noise, control.series = series.rate, series.noise, nil end
  local rate = rate_in_force(control, limits)
  local cycle_s, is_short = blackout.until_s - cycle.at_s, blackout.lasted_s < ACCEPTED_SPAN_S
  local is_window_long = cycle_s > limits.window_s - 3 and cycle_s < limits.window_s + 1
  control.cycle, control.drain_s = {at_s = blackout.until_s, tokens = 0, after_short = is_short}, 0
  if blackout.window_sum and is_window_long and (is_short or not cycle.after_short) then
    local mean = blackout.window_sum / (limits.window_s + 0.2)
    rate_cap_window(control, limits, now_s, math.max(mean, RATE.deepest_cut * rate))
  elseif blackout.ceiling and is_short then
    local of_cycle = cycle_s < ACCEPTED_SPAN_S + 2 and cycle.tokens / cycle_s or 0
    if not (control.window_cap or rate_follow_window(control, limits, now_s)) then
      rate_cut(control, limits, now_s, math.max(blackout.ceiling, of_cycle), rate)
    end
  else
    control.wasted = 0
    rate_set(control, limits, now_s, rate, true)
    return
  end
  control.reason = blackout.reason
end
