-- Take back the messages of some flows that no worker holds, whatever their marks. A repeat finds none.
-- Keys:      see lib/queue.lua
-- Arguments: flows [name, ...]
-- Reply:     {}
-- Uses: drop
for _, flow in ipairs(A.flows) do
  for _, variant in ipairs(queue_variants(flow)) do queue_drop(variant) end
end
