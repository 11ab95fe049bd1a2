-- Finds the customer's plan and entitlement for the steps that follow. Writes nothing.
-- Keys:      customer:<id>
-- Arguments: policy, customer, and optionally entitlement, member, tags (as JSON)
-- Reply:     entitlement; or stop, with problem ('plan' or 'entitlement'), customer, entitlement and plan.
-- Gives: account
-- Uses: policy
Ledger.policy = COMMON[A.policy]
local account = Ledger.find(A.customer, A.entitlement)
if account.problem then
  return {
    stop = true, problem = account.problem, customer = A.customer, entitlement = A.entitlement, plan = account.plan,
  }
end
account.member, account.tags = A.member, A.tags
SHARED.account = account
return {entitlement = account.entitlement}
