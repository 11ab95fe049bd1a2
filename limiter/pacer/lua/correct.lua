-- Replace a sent call's estimate with what it used. Takes effect once.
-- Keys:      see lib/
-- Arguments: quota, account, id, late_us (how long after its slot the request left), waited_us (before that),
--            is_unanswered (its caller stopped waiting for the answer),
--            and when the usage is known: tokens and input (both weighted), output, is_output_known, cost_nano
-- Reply:     {}
-- Takes if given: settled
-- Uses: pacer_slot, pacer_kind, pacer_delay, totals
-- A customer's turn is not corrected for a smaller share of a call.
local NEAR_ENOUGH = 0.02
local slot = slot_read(A.id)
if not slot then return end
local state = pacer_load(A.quota, A.account)
local left_us = slot.call and slot.call.at_us or slot.start_us
route_advance(state, A.tokens and left_us)

local function add_duration(name, us)
  -- The second result is the exponent of the next power of two.
  totals_add(name, select(2, math.frexp(math.max(us, 1000) / 1e6)), state.model, 1)
  totals_add(name, 'sum', state.model, us)
end
add_duration('wait', A.waited_us)
local cost_nano = A.cost_nano or SHARED.settled and SHARED.settled.cost_nano
slot_close(state, A.id, slot, {tpm = A.tokens, spend = cost_nano}, math.min(slot.start_us + A.late_us, NOW_US + 2000))
route_ended(state, A.is_unanswered and 'timeout')

if A.tokens then
  local means = state.means
  means.calls = (means.calls or 0) + 1
  local function learn(name, value)
    means[name] = (means[name] or value) + (value - (means[name] or value)) / math.min(means.calls, 100)
  end
  -- A new cache or a blocked prompt says nothing of how long answers are.
  if A.output > 0 then
    learn('output_error', math.abs(A.output - (means.output or 0)))
    learn('output', A.output)
  end
  if slot.stated then learn(STATED_ERROR, math.min(math.abs(A.input - slot.stated) / math.max(slot.stated, 1), 1)) end
  learn('tokens', A.tokens)
  learn('latency_us', math.max(NOW_US - slot.start_us, 0))
  pacer_history(state, slot.start_us, 'calls', 1)
  pacer_history(state, slot.start_us, 'answered', A.tokens)
  pacer_history(state, slot.start_us, cost_nano and 'cost' or 'unpriced', cost_nano or 1)
  state.answered_us = math.max(state.answered_us or 0, slot.start_us)
  state.answered_for = route_customer_mark(slot)
  local latency_us = math.max(NOW_US - slot.start_us - A.late_us, 0)
  add_duration('latency', latency_us)
  delay_learn(state, A.output, latency_us, A.tokens, A.is_output_known)
  state.silence = nil
  if slot.kind then
    kind_save(kind_open(pacer_load(A.quota), state, slot.kind, left_us))
  else
    state.slowest_us = math.max(latency_us, 0.9 * (state.slowest_us or 0))
  end
  if slot.turn and math.abs(A.tokens - slot.turn.tokens) > NEAR_ENOUGH * A.tokens then
    local turn = slot.turn
    redis.call('ZADD', turn.key, 'XX', 'INCR', (A.tokens - turn.tokens) / turn.share, turn.member)
  end
end
pacer_save(state)
