-- Read the segment that has waited longest for the regression. It keeps its place until set_slope.lua.
-- Keys:      see lib/windows.lua
-- Arguments: server
-- Reply:     waiting (how many segments are); if any: name, bases, used, simple_slope
-- Uses: windows
open_windows(A.server)
local name = redis.call('ZRANGE', HOLDS .. 'changed', 0, 0)[1]
if not name then return { waiting = 0 } end
local fit = read_record(HOLDS .. FIT .. name)
local xs, ys = read_calls(name)
return {
  waiting = redis.call('ZCARD', HOLDS .. 'changed'),
  name = name,
  bases = xs,
  used = ys,
  simple_slope = fit and fit.simple_slope or 0,
}
