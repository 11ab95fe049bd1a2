-- Adds some of a customer's usage rows to those of the erased customers, so that the day's totals stay. Safe to repeat.
-- Keys:      usage:<day>
-- Arguments: day, fields
-- Reply:     empty.
-- Uses: policy, rows
local key = P .. 'usage:' .. A.day
for _, field in ipairs(A.fields) do
  local packed = redis.call('HGET', key, field)
  if packed then
    Ledger.add_to_row(A.day, Ledger.ERASED .. field:match('\t[^\t]*\t[^\t]*'), cmsgpack.unpack(packed))
    redis.call('HDEL', key, field)
  end
end
