-- Expires one batch of overdue holds.
-- Keys:      holds, hold:<id>, customer:<id>, fleet, events
-- Arguments: policy
-- Reply:     expired (how many), more.
-- Uses: policy, holds
Ledger.policy = COMMON[A.policy]
local expired, more = Ledger.expire_overdue()
return {expired = expired, more = more}
