-- Give a segment the regression's slope. The fixed part is then the quantile of what the slope leaves, as it is at
-- the regression's own optimum, but over the calls of this moment.
-- Keys:      see lib/windows.lua
-- Arguments: server, name, slope (nil if the regression found none better), quantile
-- Reply:     nothing
-- Uses: windows, fit
open_windows(A.server)
redis.call('ZREM', HOLDS .. 'changed', A.name)
local key = HOLDS .. FIT .. A.name
local fit = read_record(key)
local xs, ys = read_calls(A.name)
if not fit or #xs == 0 then return {} end
fit.regressed_slope, fit.regressed_at = A.slope, fit.calls
refit(fit, xs, ys, A.quantile, basis_in_tokens(A.name))
redis.call('SET', key, cmsgpack.pack(fit), 'KEEPTTL')
return {}
