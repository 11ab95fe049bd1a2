-- Report how well a model's input is being estimated.
-- Keys:      see observe_input.lua
-- Arguments: server, model
-- Reply:     languages; samples; error and bias once an estimate has been checked
-- Uses: records, sums
local prefix = input_prefix(A.server)
local reply = { languages = {} }
for _, group in ipairs({ 'named', 'detected' }) do
  for _, key in ipairs(redis.call('ZRANGE', prefix .. group .. ':' .. A.model, 0, -1)) do
    table.insert(reply.languages, key)
  end
end
local live = read_record(prefix .. 'live:' .. A.model)
if live then
  reply.samples = live.calls
  if live.checked > 0 then reply.error, reply.bias = live.error / live.checked, live.estimated / live.counted - 1 end
end
return reply
