-- Read a quota's history. Changes nothing.
-- Keys:      see lib/pacer_meter.lua
-- Arguments: quota, span_us
-- Reply:     {now_us, blocks = [["<10 s bucket>:<figure>", total, ...], ...]}
-- Uses: pacer_meter
local state, blocks = pacer_load(A.quota), {}
for block = math.floor((NOW_US - A.span_us) / 600e6), math.floor(NOW_US / 600e6) do
  blocks[#blocks + 1] = redis.call('HGETALL', history_key(state, block))
end
return {now_us = NOW_US, blocks = blocks}
