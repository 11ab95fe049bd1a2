-- Give a segment the regression's slope. The fixed part is then the quantile of what the slope leaves, as it is at
-- the regression's own optimum, but over the calls of this moment.
-- Keys:      see lib/windows.lua
-- Arguments: name, slope (nil if the regression found none better), quantile
-- Reply:     nothing
-- Uses: windows, line
redis.call('ZREM', HOLDS .. 'changed', A.name)
local key = HOLDS .. 'line:' .. A.name
local line = read_record(key)
local xs, ys = read_calls(A.name)
if not line or #xs == 0 then return {} end
line.regressed_slope, line.regressed_at = A.slope, line.calls
fit_line(line, xs, ys, A.quantile, basis_in_tokens(A.name))
redis.call('SET', key, cmsgpack.pack(line), 'KEEPTTL')
return {}
