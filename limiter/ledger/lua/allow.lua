-- Decides as reserve.lua does, and records the amount at once. Follows account.lua.
-- Keys:      allowed:<digest> (a mark that this id was recorded), and those of settle.lua
-- Arguments: id, remember_s, value, and optionally model, line, cost
-- Reply:     lagging (optional), or a denial.
-- Uses: policy, admit, record
local account = Ledger.current
local mark = P .. 'allowed:' .. redis.sha1hex(account.customer .. '\t' .. account.entitlement .. '\t' .. A.id)
if redis.call('EXISTS', mark) == 1 then return {} end
local denial, hold, books = Ledger.admit(account, A)
if denial then return denial end
Ledger.record(books, account.rule, hold, A)
redis.call('SET', mark, 1, 'EX', A.remember_s)
return {lagging = Ledger.lagging}
