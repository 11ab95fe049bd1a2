-- Slowing a quota down after refusals that name no limit, and only if they are the quota's fault.
-- A cut is {factor, before, at_us, reason, guard (it also lowers what the window may hold), trust, doubts}.
-- Refusals are the quota's if nothing gets through, or if the calls that met them got through later: then they fell
-- at random. Its `trust` is 'proved' once the second has been seen, and 'doubted' if after that, tasks were refused
-- again while others got through.
-- Uses: pacer_meter

local CUT_FLOOR = 0.05
-- A run of refusals is judged once it has this many and has lasted this long.
local RUN_REFUSALS, RUN_US = 3, 600e3
local DOUBTS = 5
local WASTED_TURN_COSTS = 15

-- `refusal` is {action, reason, counted, at_us (when its call started)}.
local function cut_rate(state, refusal)
  local factor, last, acquitted = pacer_factor(state), state.cut, state.acquitted
  if acquitted and acquitted.reason == refusal.reason and refusal.at_us < acquitted.at_us then return end
  -- One refusal in fifty is background noise, and must not wind the rate down step by step.
  state.strain = math.min(state.strain + 1, 4)
  local sustained = state.strain > 2.5
  if (last or refusal.counted) and not sustained then return end
  local window_full = sustained and refusal.action == 'window'
  local same_episode = last and refusal.at_us < last.at_us + state.file.window_us / 6
  if same_episode and (last.guard or not window_full) then return end
  local cut = {factor = factor * 0.8, at_us = NOW_US, reason = refusal.reason, trust = last and last.trust}
  if window_full then
    -- What the window holds is what the provider was willing to take. It replaces this episode's first guess.
    if same_episode then factor = last.before end
    local accepted = meter_open(state, 'tpm').sum / (pacer_limit(state, 'tpm') * factor)
    cut.factor, cut.guard = factor * math.max(0.3, 0.95 * math.min(accepted, 1)), true
  end
  cut.factor, cut.before = math.max(cut.factor, CUT_FLOOR), factor
  state.cut, state.cut_at_us = cut, NOW_US
  if sustained then state.strain = 0 end
end

local function cut_prove(state)
  if state.cut then state.cut.trust, state.cut.doubts = 'proved', nil end
end

local function is_near_proved_limit(state)
  return state.cut and state.cut.trust == 'proved' and state.cut.guard
end

-- The window holds about what the provider was last seen to take.
local function is_at_guard(state)
  if not (state.cut and state.cut.guard) then return false end
  return meter_open(state, 'tpm').sum > 0.9 * pacer_limit(state, 'tpm') * state.cut.factor
end

-- A task was refused again while others got through.
local function cut_doubt(state)
  local cut = state.cut
  -- An answer from before the cut does not show that the provider has room now.
  if not cut or (state.answered_us or 0) <= cut.at_us then return end
  cut.doubts = (cut.doubts or 0) + 1
  if cut.doubts >= DOUBTS and cut.trust then cut.trust = 'doubted' elseif cut.doubts >= DOUBTS then state.cut = nil end
end

-- Such a task uses no quota, but it does use a turn. Counted as one call, the bad tasks of fifty customers would leave
-- another customer a fiftieth of the turns.
local function charge_wasted_turn(slot)
  local turn = slot.turn
  if not turn then return end
  redis.call('ZADD', turn.key, 'XX', 'INCR', WASTED_TURN_COSTS * turn.tokens / turn.share, 'c' .. turn.customer)
end

-- Calls failed by a worker's own fault. Until that was known, they looked like the quota's.
local function cut_acquit(state, reason)
  if state.cut and state.cut.reason == reason then state.cut, state.strain = nil, 0 end
  state.acquitted = {reason = reason, at_us = NOW_US}
end

-- Adds a refusal to the run. Gives true if it ends one in which next to nothing got through.
-- Answers come too late to tell, so a call that has not been refused counts as having got through.
local function run_extend(state, slot, is_first)
  local run, offset = state.run, slot.offset or 0
  if not run or offset < run.from then
    run = {from = offset, to = offset, began_us = slot.start_us, tokens = 0, tasks = 0}
  end
  run.to, run.tokens = math.max(run.to, offset + slot.expected.tpm), run.tokens + slot.expected.tpm
  -- One task that is refused again and again proves nothing, unless the window is full.
  run.tasks = run.tasks + ((is_first or is_at_guard(state)) and 1 or 0)
  state.run = run
  if slot.start_us - run.began_us < RUN_US then return false end
  if run.tokens < 0.8 * (run.to - run.from) then
    state.run, state.others_pass_us = nil, NOW_US
  elseif run.tasks >= RUN_REFUSALS then
    state.run, state.others_pass_us = nil, nil
    return true
  end
  return false
end
