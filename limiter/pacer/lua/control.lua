-- An operator's change, for the whole fleet. With no change it only offers the caller's file.
-- Keys:      see lib/pacer_state.lua and lib/pacer_kind.lua
-- Arguments: quota, file, operator (whose own file does not count),
--            and any of: override {tpm, rpm, rpd, spend}, reset, reset_spend, pause (a reason), resume
-- Reply:     {follows_file}: whether the fleet's quota is the one in the caller's file
-- Uses: pacer_kind
local state = pacer_load(A.quota)
if not A.operator or not state.file then pacer_offer(state, A.file) end
if A.reset then state.override, state.override_us = {}, WALL_US end
if A.reset_spend then state.override.spend = nil end
for name, value in pairs(A.override or {}) do
  state.override[name], state.override_us = value, WALL_US
end
if A.reset or A.override then
  state.learned = {}
  -- A timestamp far ahead was priced at the old quota; the guard still holds the window to the new one.
  if pacer_limit(state, 'spend') then meter_open(state, 'spend') end
  for _, meter in pairs(state.meters) do meter.next_us = math.min(meter.next_us, NOW_US + 1e6) end
end
if A.pause then state.paused = A.pause end
if A.resume then
  state.paused, state.pause, state.avoid, state.passed = nil, nil, nil, state.sent
  for _, name in ipairs(redis.call('ZRANGE', kind_index(state), 0, -1)) do redis.call('DEL', kind_key(state, name)) end
  redis.call('DEL', kind_index(state))
end
-- With no stated quota, the rate that was found is all there is to go by.
if (A.resume or A.reset or A.override) and pacer_limit(state, 'tpm') then state.control = nil end
route_advance(state)
pacer_post_parking(state)
pacer_save(state)
return {follows_file = state.file.id == A.file.id and next(state.override) == nil}
