-- Records what a call used and frees its hold, once. A plan that has left the file does not stop it.
-- Keys:      hold:<id>, holds, finished:*, customer:<id>, fleet, ranking, usage:<day>, events, unknown-outcomes
-- Arguments: policy, id, value, and optionally copy (of the hold's record), tokens, cost, estimated, task_id
-- Reply:     state ('open', 'expired' or 'lost'), used, cost (if known), lagging (optional); empty for a repeat.
-- Gives: settled
-- Uses: policy, events, meters, holds, record
local OUTCOMES_KEPT = 1000

Ledger.policy = A.policy
local hold, state = Ledger.finish(A.id, A.copy)
if not hold then
  SHARED.settled = {is_repeat = true}
  return {}
end

local books = Ledger.load(hold.customer, hold.entitlement)
local account = Ledger.account(hold.customer, hold.entitlement, books.plan)
if account.new and account.plan then redis.call('HSET', books.key, 'plan', account.plan) end
if state == 'open' then Ledger.count_hold(books, hold, -1) end
-- A strict hold is the most that its call can use, so a guess above it is wrong.
if A.estimated and account.rule.strict then A.value = math.min(A.value, hold.amount) end
local used, cost = Ledger.record(books, account.rule, hold, A)
SHARED.settled = {account = account, cost_nano = cost, predicted = hold.predicted and hold.amount or nil}

if A.estimated then
  Ledger.emit('charge-estimated', hold, 'amount', A.value, 'hold', A.id, 'task_id', A.task_id or '')
  redis.call('LPUSH', P .. 'unknown-outcomes', cmsgpack.pack({
    hold_id = A.id, task_id = A.task_id, customer = hold.customer, entitlement = hold.entitlement,
    model = hold.model, amount = A.value, at = NOW_US / 1e6,
  }))
  redis.call('LTRIM', P .. 'unknown-outcomes', 0, OUTCOMES_KEPT - 1)
end
return {state = state, used = used, cost = cost, lagging = Ledger.lagging}
