-- Take back the messages of some flows that no worker holds, recovered ones too. A repeat finds none.
-- Keys:      see lib/queue.lua
-- Arguments: flows [name, ...]
-- Reply:     {}
-- Uses: drop
for _, flow in ipairs(A.flows) do
  queue_drop(flow)
  queue_drop(flow .. RECOVERED)
end
