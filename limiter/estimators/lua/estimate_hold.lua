-- Explain the prediction for a call, changing nothing.
-- Keys:      see lib/windows.lua
-- Arguments: server, customer (nil for the unlimited account), context,
--            quantile (optional: another than the configured one)
-- Reply:     value, own, samples, fixed and slope, unless nothing is learned or the context lacks the basis
-- Needs: account
-- Uses: windows, fit
open_windows(A.server)
local scope, segment, basis = locate_call(SHARED.account, A.context)
if not basis then return {} end
local fit, name, own = serving_fit(scope .. '\t' .. segment, A.customer)
if not fit then return {} end
if A.quantile then
  local xs, ys = read_calls(name)
  if #xs == 0 then return {} end
  fit = {regressed_slope = fit.slope}
  refit(fit, xs, ys, A.quantile, basis_in_tokens(name))
end
return { value = fit_value(fit, basis), own = own, samples = fit.samples, fixed = fit.fixed, slope = fit.slope }
