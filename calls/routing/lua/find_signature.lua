-- Which route gave a thought signature? Changes nothing.
-- Keys:      see note_signatures.lua
-- Arguments: digest, routes (the names of those that could have)
-- Reply:     {route}, or {} if it is not remembered
for _, key in ipairs({P .. 'signatures', P .. 'signatures:bulk'}) do
  for _, route in ipairs(A.routes) do
    if redis.call('ZSCORE', key, A.digest .. ' ' .. route) then return {route = route} end
  end
end
