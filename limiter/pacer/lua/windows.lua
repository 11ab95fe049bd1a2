-- Read what a quota's guards have counted, bucket by bucket. Changes nothing.
-- Keys:      see lib/pacer_meter.lua
-- Arguments: quota
-- Reply:     {changed_us (when the limits last changed, as a date), and for each of tpm and rpm that has been paced:
--            {step_us, buckets = [bucket, amount, ...]}}
-- Uses: pacer_meter
local state = pacer_load(A.quota)
local reply = {changed_us = math.max(state.override_us or 0, state.file and state.file.written_us or 0)}
for _, learned in pairs(state.learned) do
  local at_us = learned.until_us > NOW_US and learned.at_us or learned.until_us
  reply.changed_us = math.max(reply.changed_us, at_us - NOW_US + WALL_US)
end
for _, name in ipairs({'tpm', 'rpm'}) do
  if state.meters[name] then
    reply[name] = {step_us = state.meters[name].step_us, buckets = redis.call('HGETALL', meter_key(state, name))}
  end
end
return reply
