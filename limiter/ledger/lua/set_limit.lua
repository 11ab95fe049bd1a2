-- Sets or removes one customer's own limit, or that of the account's member.
-- Keys:      customer:<id>, members:<id>, ranking
-- Arguments: value (left out to remove it), for_us (optional)
-- Reply:     empty.
-- Needs: account
-- Uses: policy, meters, edit
local account = Ledger.use(SHARED.account)
local books = Ledger.load(account)
local meter = books.member or books.meter
meter.refused_us, meter.override = nil, A.value and {value = A.value, until_us = A.for_us and WALL_US + A.for_us}
Ledger.save_edit(account, books)
