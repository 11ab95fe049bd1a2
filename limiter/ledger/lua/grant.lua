-- Adds extra credit, once for each id.
-- Keys:      customer:<id>, grants:<id> (ids already granted -> amount), ranking, events
-- Arguments: id, amount, most (live grants), for_us (optional)
-- Reply:     empty; or before (the amount that this id already granted); or full.
-- Needs: account
-- Uses: policy, events, meters, edit
local account = Ledger.use(SHARED.account)
local ids, id = P .. 'grants:' .. account.customer, account.entitlement .. '\t' .. A.id
local before = redis.call('HGET', ids, id)
if before then return {before = tonumber(before)} end

local books = Ledger.load(account)
local grants, live = {}, 0
for _, grant in ipairs(books.meter.grants or {}) do
  local left_us = (grant.until_us or math.huge) - WALL_US
  -- A grant that has just expired may still have to pay for a call that it admitted.
  if grant.left > 0 and left_us > -86400e6 then
    grants[#grants + 1], live = grant, live + (left_us > 0 and 1 or 0)
  end
end
local last = grants[#grants]
if last and not last.until_us and not A.for_us then
  last.left = last.left + A.amount
elseif live >= A.most then
  return {full = true}
else
  grants[#grants + 1] = {left = A.amount, until_us = A.for_us and WALL_US + A.for_us}
  table.sort(grants, function(a, b) return (a.until_us or math.huge) < (b.until_us or math.huge) end)
end
books.meter.grants = grants
Ledger.save_edit(account, books)
redis.call('HSET', ids, id, A.amount)
Ledger.emit('credit-granted', account, 'amount', A.amount, 'key', A.id)
