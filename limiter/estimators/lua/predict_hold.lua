-- Predict what a call will use, and put it in SHARED.predicted and SHARED.predict_among for the ledger.
-- Keys:      see lib/windows.lua
-- Arguments: customer (nil for the unlimited account), context, floor, ceiling (optional)
-- Reply:     value, unless nothing is learned or the context lacks the basis
-- Uses: windows, line
local scope, segment, basis = locate_call(A.context)
if not basis then return {} end
local name = scope .. '\t' .. segment
local line, _, own = serving_line(name, A.customer)
if not line then return {} end

local function predict(by)
  return math.max(math.min(line_value(by, basis), A.ceiling or math.huge), A.floor)
end

SHARED.predicted = predict(line)
-- Short calls end first, so a line that has seen fewer calls than are now open has seen mostly short ones.
-- Gives the prediction for a customer with this many open holds, and whether it rests on enough calls.
function SHARED.predict_among(open)
  if line.calls > math.min(open, 100) then return SHARED.predicted, true end
  local pooled = own and serving_line(name) or line
  return math.max(SHARED.predicted, predict(pooled)), pooled.calls > math.min(open, 100)
end
return { value = SHARED.predicted }
