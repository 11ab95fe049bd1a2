-- Sets or removes one customer's own limit.
-- Keys:      customer:<id>, ranking
-- Arguments: value (left out to remove it), for_us (optional)
-- Reply:     empty.
-- Needs: account
-- Uses: policy, meters, edit
local account = Ledger.use(SHARED.account)
local books = Ledger.load(account.customer, account.entitlement)
books.meter.override = A.value and {value = A.value, until_us = A.for_us and NOW_US + A.for_us}
Ledger.save_edit(account, books)
