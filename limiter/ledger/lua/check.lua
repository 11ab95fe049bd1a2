-- Decides as reserve.lua does, and holds nothing.
-- Keys:      customer:<id>, fleet, holds
-- Arguments: those of reserve.lua, but id and ttl_us
-- Reply:     empty, or a denial.
-- Needs: account
-- Takes if given: prediction
-- Uses: policy, admit
A.dry, A.prediction = true, SHARED.prediction
return (Ledger.admit(Ledger.use(SHARED.account), A))
