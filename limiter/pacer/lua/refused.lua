-- The provider turned a call away. Slow or pause whatever is to blame, once however many calls met the same refusal.
-- Keys:      see lib/
-- Arguments: quota, id, midnights_us, reason, detail, status, counted (it may have used quota), and what to do:
--            blame ("worker", "task", "kind" or "quota"), is_first (of its task's refusals),
--            action "window" (a quota is full), "overload", "daily" or "probe" (pause until a trial call succeeds),
--            delay_us (the provider's own, or the first gap between probes), meter and limit (if it named its quota)
-- Reply:     {}
-- Uses: pacer_slot, pacer_cut, pacer_kind
local LEARNED_US = 3600e6
local LONGEST_PROBE_GAP_US = 60e6

local slot = slot_read(A.id)
if not slot then return end
local state = pacer_load(A.quota)
-- Unless others are getting through, the timestamp keeps its advance, so that refused calls are not followed by more.
local others_pass = A.blame ~= 'quota' or NOW_US - (state.others_pass_us or 0) < 3e6 and not state.cut
if A.counted then
  slot_close(state, A.id, slot, {}, slot.start_us)
else
  slot_undo(state, A.id, slot, not others_pass)
end
A.at_us = slot.start_us
if A.status == 429 then history_add(state, slot.start_us, 'refused', 1) end

local function pause(until_us, probe_us)
  if state.pause and state.pause.until_us > until_us and not slot.probe then return end
  state.pause = {reason = A.reason, detail = A.detail, until_us = until_us, probe_us = probe_us}
end

local function just_after_midnight()
  for _, midnight_us in ipairs(A.midnights_us) do
    if WALL_US >= midnight_us and WALL_US - midnight_us < 3600e6 then return true end
  end
end

if A.blame == 'worker' then
  cut_acquit(state, A.reason)
elseif A.blame == 'kind' then
  kind_refused(state, slot, A)
elseif A.blame == 'task' then
  cut_doubt(state)
  if not state.cut then charge_wasted_turn(slot) end
elseif A.action == 'daily' and just_after_midnight() then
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
elseif A.limit or A.delay_us then
  local known = A.meter and state.learned[A.meter]
  if A.limit and A.limit < (pacer_limit(state, A.meter) or math.huge) then
    state.learned[A.meter] = {value = A.limit, at_us = NOW_US, until_us = NOW_US + LEARNED_US}
  elseif not (known and slot.start_us < known.at_us + 2e6) then
    cut_rate(state, A)
    cut_prove(state)
  end
  if A.delay_us then pause(NOW_US + A.delay_us) end
elseif run_extend(state, slot, A.is_first) then
  state.strain = 4
  cut_rate(state, A)
elseif A.is_first and is_near_proved_limit(state) then
  -- The provider's limit is known to be near, so there is no need to wait for the retry.
  cut_rate(state, A)
end
if A.blame == 'quota' then state.owed = nil end
pacer_post_parking(state)
pacer_save(state)
