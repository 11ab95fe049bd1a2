-- Appending to the event stream, and keeping it bounded.
-- Keys: events (stream), events:seq (how many were ever appended), events:consumers (name -> "<seq> <id>" last read).
-- Uses: policy

-- Keeps the newest `keep` of the `seq` events, and those that a consumer has yet to read.
function Ledger.trim_events(seq, keep)
  local most = Ledger.policy.unread_events
  local cursors = redis.call('HGETALL', P .. 'events:consumers')
  for i = 1, #cursors, 2 do
    local unread = seq - tonumber(string.match(cursors[i + 1], '^%d+'))
    keep = math.max(keep, math.min(unread, most))
    if unread > most / 2 then Ledger.lagging = {cursors[i], unread, most} end
  end
  redis.call('XTRIM', P .. 'events', 'MAXLEN', '~', keep)
end

-- `subject` has a customer and an entitlement. The rest are fields and their values.
function Ledger.emit(kind, subject, ...)
  local seq = redis.call('INCR', P .. 'events:seq')
  redis.call('XADD', P .. 'events', '*', 'seq', seq, 'type', kind, 'customer', subject.customer,
    'entitlement', subject.entitlement, ...)
  if seq % 100 == 0 then Ledger.trim_events(seq, Ledger.policy.events) end
end
