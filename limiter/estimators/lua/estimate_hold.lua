-- Explain the prediction for a call, changing nothing.
-- Keys:      see lib/windows.lua
-- Arguments: customer (nil for the unlimited account), context, quantile (optional: another than the configured one)
-- Reply:     value, own, samples, fixed and slope, unless nothing is learned or the context lacks the basis
-- Uses: windows, line
local scope, segment, basis = locate_call(A.context)
if not basis then return {} end
local line, name, own = serving_line(scope .. '\t' .. segment, A.customer)
if not line then return {} end
if A.quantile then
  local xs, ys = read_calls(name)
  if #xs == 0 then return {} end
  line.regressed_slope = line.slope
  fit_line(line, xs, ys, A.quantile, basis_in_tokens(name))
end
return { value = line_value(line, basis), own = own, samples = line.samples, fixed = line.fixed, slope = line.slope }
