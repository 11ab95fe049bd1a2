-- Read the segment that has waited longest for the regression. It stays in line until set_slope.lua.
-- Keys:      see lib/windows.lua
-- Arguments: none
-- Reply:     waiting (how many segments are); if any: name, bases, used, plain_slope
-- Uses: windows
local name = redis.call('ZRANGE', HOLDS .. 'changed', 0, 0)[1]
if not name then return { waiting = 0 } end
local line = read_record(HOLDS .. 'line:' .. name)
local xs, ys = read_calls(name)
return {
  waiting = redis.call('ZCARD', HOLDS .. 'changed'),
  name = name,
  bases = xs,
  used = ys,
  plain_slope = line and line.plain_slope or 0,
}
