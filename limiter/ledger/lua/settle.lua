-- Records what a call used and frees its hold, once. A plan that has left the file does not stop it.
-- Keys:      hold:<id>, holds, finished:*, customer:<id>, members:<id>, fleet, ranking, events, unknown-outcomes,
--            and those of lib/rows.lua
-- Arguments: policy, id, value, and optionally copy (of the hold's record), tokens, cost, estimated, task_id
-- Reply:     state ('open', 'expired' or 'lost'), used, cost (if known), lagging (optional); empty for a repeat.
-- Gives: settled
-- Uses: policy, events, meters, holds, record
local OUTCOMES_KEPT = 1000

Ledger.policy = COMMON[A.policy]
local hold, state = Ledger.finish(A.id, A.copy)
if not hold then
  SHARED.settled = {is_repeat = true}
  return {}
end

if state == 'lost' and Ledger.was_erased(hold) then Ledger.disown(hold) end
local books = Ledger.load(hold)
local account = Ledger.account(hold.customer, hold.entitlement, books.plan)
if account.new and account.plan then redis.call('HSET', books.key, 'plan', account.plan) end
if state == 'open' then Ledger.count_hold(books, hold, -1) end
local charge = Ledger.record(books, account.rule, hold, A)
SHARED.settled = {
  account = account, cost_nano = charge.cost, size = charge.size, is_erased = hold.customer == Ledger.ERASED,
  predicted = hold.predicted and (hold.tokens or hold.amount) or nil,
}

if A.estimated then
  Ledger.emit('charge-estimated', hold, 'amount', charge.amount, 'hold', A.id, 'task_id', A.task_id or '')
  redis.call('LPUSH', P .. 'unknown-outcomes', cmsgpack.pack({
    hold_id = A.id, task_id = A.task_id, customer = hold.customer, entitlement = hold.entitlement,
    model = hold.model, amount = charge.amount, at = WALL_US / 1e6,
  }))
  redis.call('LTRIM', P .. 'unknown-outcomes', 0, OUTCOMES_KEPT - 1)
end
return {state = state, used = charge.used, cost = charge.cost, lagging = Ledger.lagging}
