-- Could a call start now on this quota, and if not, why and for how long? Books nothing.
-- Keys:      see lib/
-- Arguments: quota, file (used until a process has paced this model)
-- Reply:     tpm, rpm and rpd (in force), factor (the share after a cut), window_s, wait_s (until the next free time),
--            room (the tokens that the guard would admit), stopped (why, if the quota sends nothing for now),
--            avoided (why, if calls had better go elsewhere), and is_confirmed (neither is a mere suspicion)
-- Uses: pacer_route
local state = pacer_load(A.quota)
local is_known = state.file_seen_us ~= nil
state.file = state.file or A.file
route_advance(state)
local stopped, until_us = pacer_stopped(state)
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
local pause, avoid = state.pause, state.avoid.pause
if avoid and avoid.until_us <= NOW_US then avoid = nil end
local is_confirmed = stopped and (not pause or pause.failed_us or not pause.gap_us) or avoid and avoid.failed_us
return {
  tpm = tpm, rpm = pacer_limit(state, 'rpm'), rpd = pacer_limit(state, 'rpd'), factor = factor,
  window_s = state.file.window_us / 1e6, wait_s = (until_us - NOW_US) / 1e6, room = room, stopped = stopped,
  avoided = avoid and avoid.reason, is_confirmed = is_confirmed and true or false,
}
