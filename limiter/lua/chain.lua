-- The frame that every operation runs in (see store.py).
-- Keys:      none declared; operations build theirs from P, since some depend on the clock or on stored state.
-- Arguments: one MessagePack list: key prefix, each step's arguments, and optionally the time in microseconds.
-- Reply:     a MessagePack list of the steps' replies, up to the first that says stop.
local INPUT = cmsgpack.unpack(ARGV[1])
local P, NOW_US = INPUT[1], INPUT[3]
if not NOW_US then
  local time = redis.call('TIME')
  NOW_US = time[1] * 1000000 + time[2]
end
local SHARED, STEPS = {}, {}

--[[steps]]

local replies = {}
for i = 1, #STEPS do
  replies[i] = STEPS[i](INPUT[2][i]) or {}
  if replies[i].stop then break end
end
return cmsgpack.pack(replies)
