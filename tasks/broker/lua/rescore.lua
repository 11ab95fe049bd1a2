-- Put a flow in its true place, now that one of its calls has been sized and has its turn. Safe to repeat.
-- Keys:      see lib/queue.lua
-- Arguments: flow, bytes (of the call's message)
-- Reply:     {}
-- Needs: turn
-- Uses: queue
local turn, turns = SHARED.turn, queue_turns(A.flow)
local score = tonumber(redis.call('ZSCORE', turns, A.flow))
if score and score < ASLEEP then
  redis.call('ZADD', turns, turn.at + turn.length, A.flow)
  redis.call('HSET', P .. 'queue-rates', A.flow, turn.length / A.bytes)
end
