-- Takes a customer's name out of the slots that are booked, which a process that died would leave for minutes.
-- Keys:      pacer-slot:<id>
-- Arguments: customer, keys (of slots)
-- Reply:     {}
for _, key in ipairs(A.keys) do
  local packed = redis.call('GET', key)
  local slot = packed and cmsgpack.unpack(packed)
  if slot and slot.turn and slot.turn.customer == A.customer then
    slot.turn = nil
    redis.call('SET', key, cmsgpack.pack(slot), 'KEEPTTL')
  end
end
