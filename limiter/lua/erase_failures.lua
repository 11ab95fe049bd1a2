-- Take one customer's calls out of the lists of failures. Safe to repeat.
-- Keys:      see note_failure.lua
-- Arguments: customer
-- Reply:     {}
for _, name in ipairs(redis.call('SMEMBERS', P .. 'failures')) do
  local list = P .. 'failures:' .. name
  for _, packed in ipairs(redis.call('LRANGE', list, 0, -1)) do
    if cmsgpack.unpack(packed).customer == A.customer then redis.call('LREM', list, 0, packed) end
  end
end
