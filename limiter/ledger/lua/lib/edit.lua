-- Changing the meter that account.lua found, which makes the customer if they are new.
-- Uses: policy, meters

function Ledger.save_edit(account, books)
  if account.new then redis.call('HSET', books.key, 'plan', account.plan) end
  if books.new then Ledger.rank(account, 0) end
  books.meter.refused_us = nil
  Ledger.save(books)
end
