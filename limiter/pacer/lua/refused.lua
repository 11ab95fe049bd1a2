-- The provider turned a call away: slow or pause the whole fleet, once however many calls met the same refusal.
-- Keys:      see lib/
-- Arguments: quota, id, midnights_us, reason, detail, status, counted (it may have used quota), and what to do:
--            action "window" (a quota is full), "overload", "daily" or "probe" (pause until a trial call succeeds),
--            delay_us (the provider's own, or the first gap between probes), meter and limit (if it named its quota)
-- Reply:     {}
-- Uses: pacer_slot
local FLOOR = 0.05
local LEARNED_US = 3600e6
local LONGEST_PROBE_GAP_US = 60e6

local slot = slot_read(A.id)
if not slot then return end
local state = pacer_load(A.quota)
-- The timestamp keeps its advance, so that refused calls are not followed by more at once.
if A.counted then slot_close(state, A.id, slot, {}, slot.start_us) else slot_undo(state, A.id, slot, true) end
if A.status == 429 then history_add(state, slot.start_us, 'refused', 1) end

local function pause(until_us, probe_us)
  if state.pause and state.pause.until_us > until_us and not slot.probe then return end
  state.pause = {reason = A.reason, detail = A.detail, until_us = until_us, probe_us = probe_us}
end

local function cut()
  local factor, last = pacer_factor(state), state.cut
  -- One refusal in fifty is background noise, and must not wind the rate down step by step.
  state.strain = math.min(state.strain + 1, 4)
  local sustained = state.strain > 2.5
  if (last or A.counted) and not sustained then return end
  local window_full = sustained and A.action == 'window'
  local same_episode = last and slot.start_us < last.at_us + state.file.window_us / 6
  if same_episode and (last.guard or not window_full) then return end
  if window_full then
    -- What the window holds is what the provider was willing to take. It replaces this episode's first guess.
    if same_episode then factor = last.before end
    local accepted = meter_open(state, 'tpm').sum / (pacer_limit(state, 'tpm') * factor)
    state.cut = {factor = factor * math.max(0.3, 0.95 * math.min(accepted, 1)), guard = true}
  else
    state.cut = {factor = factor * 0.8}
  end
  state.cut.factor, state.cut.before = math.max(state.cut.factor, FLOOR), factor
  state.cut.at_us, state.cut.reason = NOW_US, A.reason
  if sustained then state.strain = 0 end
end

local function just_after_midnight()
  for _, midnight_us in ipairs(A.midnights_us) do
    if NOW_US >= midnight_us and NOW_US - midnight_us < 3600e6 then return true end
  end
end

if A.action == 'daily' and just_after_midnight() then
  -- The provider's day may turn a little later than ours, and that must not cost the whole day.
  pause(NOW_US + LONGEST_PROBE_GAP_US, LONGEST_PROBE_GAP_US)
elseif A.action == 'daily' then
  pause(pacer_day_end(A.midnights_us))
elseif A.action == 'probe' then
  local gap_us = state.pause and state.pause.probe_us
  if slot.probe or not gap_us then
    gap_us = math.min(gap_us and 2 * gap_us or A.delay_us, 30 * A.delay_us, LONGEST_PROBE_GAP_US)
    pause(NOW_US + gap_us, gap_us)
  end
else
  local known = A.meter and state.learned[A.meter]
  if A.limit and A.limit < (pacer_limit(state, A.meter) or math.huge) then
    state.learned[A.meter] = {value = A.limit, at_us = NOW_US, until_us = NOW_US + LEARNED_US}
  elseif not (known and slot.start_us < known.at_us + 2e6) then
    cut()
  end
  if A.delay_us then pause(NOW_US + A.delay_us) end
end
state.owed = nil
pacer_post_parking(state)
pacer_save(state)
