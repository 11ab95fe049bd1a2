-- Could a call start now on this quota, and if not, why and for how long? Books nothing.
-- Keys:      see lib/
-- Arguments: quota, file (used until a process has paced this model)
-- Reply:     tpm, rpm and rpd (in force), factor (the share after a cut), window_s, wait_s (until the next free time),
--            room (the tokens that the guard would admit), and stopped (why, if the quota sends nothing for now)
-- Uses: pacer_meter
local state = pacer_load(A.quota)
local is_known = state.file_seen_us ~= nil
state.file = state.file or A.file
local stopped, until_us = pacer_stopped(state)
local factor, tpm = pacer_factor(state), pacer_limit(state, 'tpm')
local room = tpm
until_us = until_us or NOW_US
for _, name in ipairs(is_known and METERS or {}) do
  local limit = pacer_limit(state, name)
  if limit then
    local meter = meter_open(state, name)
    until_us = math.max(until_us, meter.next_us, meter_room_at(state, name, 1, limit))
    if name == 'tpm' then room = tpm * (state.cut and state.cut.guard and factor or 1) - meter.sum end
  end
end
if is_known then pacer_save(state) end
return {
  tpm = tpm, rpm = pacer_limit(state, 'rpm'), rpd = pacer_limit(state, 'rpd'), factor = factor,
  window_s = state.file.window_us / 1e6, wait_s = (until_us - NOW_US) / 1e6, room = room, stopped = stopped,
}
