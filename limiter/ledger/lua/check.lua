-- Decides as reserve.lua does, and holds nothing. Follows account.lua.
-- Keys:      customer:<id>, fleet, holds
-- Arguments: optionally value, line, either_cost
-- Reply:     empty, or a denial.
-- Uses: policy, admit
A.dry = true
return (Ledger.admit(Ledger.current, A))
