-- The frame that every operation runs in (see scripts.py).
-- Keys:      none declared; operations build theirs from P, since some depend on the clock or on stored state.
-- Arguments: one MessagePack list: the key prefix, each step's arguments, whether each step is optional, and
--            optionally the time in microseconds.
-- Reply:     a MessagePack list of the steps' replies, up to the first that says stop. An optional step that failed
--            replies {step_error}.
local P, ARGUMENTS, IS_OPTIONAL, NOW_US = unpack(cmsgpack.unpack(ARGV[1]), 1, 4)
if not NOW_US then
  local time = redis.call('TIME')
  NOW_US = time[1] * 1000000 + time[2]
end
local SHARED, STEPS = {}, {}

--[[steps]]

local replies = {}
for i, step in ipairs(STEPS) do
  if IS_OPTIONAL[i] then
    local ran, reply = pcall(step, ARGUMENTS[i])
    replies[i] = ran and (reply or {}) or {step_error = type(reply) == 'table' and reply.err or tostring(reply)}
  else
    replies[i] = step(ARGUMENTS[i]) or {}
  end
  if replies[i].stop then break end
end
return cmsgpack.pack(replies)
