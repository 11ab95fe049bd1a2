-- Predict what a call will use, and put it in SHARED.predicted for the ledger.
-- Keys:      see lib/windows.lua
-- Arguments: customer (nil for the unlimited account), context, floor, ceiling (optional)
-- Reply:     value, unless nothing is learned or the context lacks the basis
-- Uses: windows, line
local scope, segment, basis = locate_call(A.context)
local line = basis and serving_line(scope .. '\t' .. segment, A.customer)
if not line then return {} end
SHARED.predicted = math.max(math.min(line_value(line, basis), A.ceiling or math.huge), A.floor)
return { value = SHARED.predicted }
