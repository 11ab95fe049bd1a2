-- Read the newest failures of each model and cause. Changes nothing.
-- Keys:      see note_failure.lua
-- Arguments: each (how many from a list)
-- Reply:     {failures = [{at, model, cause, message, customer, task_id}, ...]}
local failures = {}
for _, name in ipairs(redis.call('SMEMBERS', P .. 'failures')) do
  for _, packed in ipairs(redis.call('LRANGE', P .. 'failures:' .. name, 0, A.each - 1)) do
    failures[#failures + 1] = cmsgpack.unpack(packed)
  end
end
return {failures = failures}
