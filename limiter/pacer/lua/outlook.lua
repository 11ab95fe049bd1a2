-- Could a call start now on this quota, and if not, why and for how long? Books nothing.
-- Keys:      see lib/
-- Arguments: quota, account, kind, file (used until a process has paced this model)
-- Reply:     tpm, rpm and rpd (in force), factor (the share after a cut), window_s, wait_s (until the next free time),
--            room (the tokens that the guard would admit), stopped (why, if the quota sends nothing for now),
--            avoided (why, if calls had better go elsewhere), and is_confirmed (neither is a mere suspicion)
-- Uses: pacer_kind

-- A quota that is full refuses every call for a while too, so bare 429s are an outage only once they last this long.
local BUSY_OUTAGE_US = 10e6

local home, state = pacer_load(A.quota), pacer_load(A.quota, A.account)
local is_known = state.file_seen_us ~= nil
state.file = state.file or A.file
route_advance(state)
local stopped, until_us = pacer_stopped(home.paused and home or state)
local pause = state.pause
if A.kind and not stopped then
  pause = kind_open(home, state, A.kind).pause
  if pause and pause.until_us > NOW_US then stopped, until_us = pause.reason, pause.until_us end
end
local factor, tpm = route_factor(state), pacer_tpm(state)
local room = tpm
until_us = until_us or NOW_US
for _, name in ipairs(is_known and METERS or {}) do
  if name == 'tpm' or pacer_limit(state, name) then
    local meter, limit = meter_open(state, name), meter_limit(state, name)
    until_us = math.max(until_us, meter.next_us, meter_room_at(state, name, 1, limit))
    if name == 'tpm' then room = math.min(limit - meter.sum, 2 ^ 53) end
  end
end
if is_known then pacer_save(state) end
local avoid = state.avoid.pause
if avoid and avoid.until_us <= NOW_US then avoid = nil end
local function is_sure(each)
  local may_be_full = each.reason == 'busy' and NOW_US - (each.since_us or 0) < BUSY_OUTAGE_US
  return (each.failed_us or not each.gap_us) and not may_be_full
end
local is_confirmed = stopped and (not pause or is_sure(pause)) or avoid and is_sure(avoid)
return {
  tpm = tpm, rpm = pacer_limit(state, 'rpm'), rpd = pacer_limit(state, 'rpd'), factor = factor,
  window_s = state.file.window_us / 1e6, wait_s = (until_us - NOW_US) / 1e6, room = room, stopped = stopped,
  avoided = avoid and avoid.reason, is_confirmed = is_confirmed and true or false,
}
