-- Take back a bounded batch of the messages of some flows that no worker holds. Repeat until `more` is false.
-- Keys:      see lib/queue.lua
-- Arguments: flows [name, ...]
-- Reply:     {dropped, more}
-- Uses: drop, full
write_though_full()
local flows = {}
for _, flow in ipairs(A.flows) do
  for _, variant in ipairs(queue_variants(flow)) do flows[#flows + 1] = variant end
end
local dropped = queue_drop(flows)
return {dropped = dropped, more = dropped == DROP_BATCH}
