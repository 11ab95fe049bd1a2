-- Predict what a call will use, for the ledger's reserve.
-- Keys:      see lib/windows.lua
-- Arguments: server, customer (nil for the unlimited account), context, floor, ceiling (optional)
-- Reply:     value, unless nothing is learned or the context lacks the basis
-- Needs: account
-- Gives: prediction
-- Uses: windows, fit
open_windows(A.server)
local scope, segment, basis = locate_call(SHARED.account, A.context)
if not basis then return {} end
local name = scope .. '\t' .. segment
local fit, _, own = serving_fit(name, A.customer)
if not fit then return {} end

local function predict(by)
  return math.max(math.min(fit_value(by, basis), A.ceiling or math.huge), A.floor)
end

local predicted = predict(fit)
-- Short calls end first, so a fit that has seen fewer calls than are now open has seen mostly short ones.
-- Gives the prediction for a customer with this many open holds, and whether it rests on enough calls.
SHARED.prediction = function(open)
  if fit.calls > math.min(open, 100) then return predicted, true end
  local pooled = own and serving_fit(name) or fit
  return math.max(predicted, predict(pooled)), pooled.calls > math.min(open, 100)
end
return { value = predicted }
