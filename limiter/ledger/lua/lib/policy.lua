-- The caller's policy (see policy.py), and the rule that it gives one customer's entitlement.
-- Keys: customer:<id>, a hash: plan, 'purse' (the spend counter) and meter:<entitlement>. fleet has a 'purse' too.
-- A script that is given the policy puts it in Ledger.policy.
-- Scripts of other packages share this scope, so the ledger's libraries keep everything in one table.
local Ledger = {
  UNLIMITED = '(unlimited)', ERASED = '(erased)', FLEET = P .. 'fleet', OPEN = P .. 'holds', RANKING = P .. 'ranking',
}

-- A rule travels as a list, with false or nothing for a value that is absent or usual.
-- The empty list limits nothing, and is hard and monthly, which is what a limit set for one customer then becomes.
local function read_rule(list)
  return {
    mode = list[1] or 'hard', reset = list[2] or 1, increment = list[3] or 1000, limit = list[4] or nil,
    price = list[5] or nil, overhead = list[6] or nil, strict = list[7],
    basis = list[8] or 'input', segment = list[9] or 'model',
    rated_credit = list[10], per_member = list[11] or nil, warn_at = list[12] or nil,
  }
end

local UNLIMITED_RULE = read_rule({})

function Ledger.key(customer)
  return P .. 'customer:' .. customer
end

-- Plans, and rates, come as one text with a line for each, so that only the one in use is decoded.
function Ledger.look_up(text, name)
  local _, tab = string.find(text, '\n' .. name .. '\t', 1, true)
  return tab and cjson.decode(string.sub(text, tab + 1, string.find(text, '\n', tab, true) - 1))
end

-- Gives {customer, entitlement, plan, rule, policy, new}, or the same with a problem and a rule that limits nothing.
-- `stored` is the customer's plan field.
function Ledger.account(customer, entitlement, stored)
  local policy = Ledger.policy
  local account = {customer = customer, entitlement = entitlement, rule = UNLIMITED_RULE, policy = policy}
  if customer == Ledger.UNLIMITED or customer == Ledger.ERASED or (policy.plans == '' and not stored) then
    account.entitlement = entitlement or 'default'
    return account
  end
  account.plan, account.new = stored or policy.default, not stored
  local rules = account.plan and (policy.decoded and policy.decoded[account.plan])
  if account.plan and not rules then
    rules = Ledger.look_up(policy.plans, account.plan)
    policy.decoded = {[account.plan] = rules}
  end
  if not rules then
    account.problem = 'plan'
    return account
  end
  local first = next(rules)
  if not entitlement and first and not next(rules, first) then account.entitlement = first end
  local rule = rules[account.entitlement or '']
  if rule then account.rule = read_rule(rule) else account.problem = 'entitlement' end
  return account
end

function Ledger.find(customer, entitlement)
  return Ledger.account(customer, entitlement, redis.call('HGET', Ledger.key(customer), 'plan'))
end

-- For a step that works on an account which an earlier step found.
function Ledger.use(account)
  Ledger.policy = account.policy
  return account
end
