-- The hold estimator's windows. A segment's name is <entitlement>\t<basis field>\t<segment>, and a customer's window
-- adds \t<customer>.
-- hold-estimate:calls:<name>   list of (basis, used), oldest first
-- hold-estimate:line:<name>    record: the fields of lib/fit.lua, calls (all that were ever seen) and fitted_at.
--                              A segment's also has regressed_slope, regressed_at, checked, covered and marked_us.
--                              fitted_at and regressed_at count in calls.
-- hold-estimate:segments:<entitlement>\t<basis field>   index of segments
-- hold-estimate:scopes         index of <entitlement>\t<basis field>
-- hold-estimate:changed        segments waiting for the regression, by how long
-- hold-estimate:lease          who runs the regression
-- Each server has its own of all these (see apart.lua).
-- Uses: records, apart
local FIT = 'line:'
local OWN_AFTER_CALLS = 5
local HOLDS

-- Every operation begins with this.
local function open_windows(server)
  HOLDS = prefix_for(server) .. 'hold-estimate:'
end

-- The scope, segment and basis of a call, under the ledger's account. The basis may be nil.
local function locate_call(account, context)
  local basis, segment = context[account.rule.basis], context[account.rule.segment]
  if type(basis) ~= 'number' or basis < 0 then basis = nil end
  if type(segment) == 'number' then segment = string.format('%.17g', segment) end
  return account.entitlement .. '\t' .. account.rule.basis, segment or '', basis
end

local function basis_in_tokens(name)
  local field = string.lower(string.match(name, '\t([^\t]*)'))
  return field == 'input' or field == 'prompt' or string.find(field, 'token', 1, true) ~= nil
end

local function read_calls(name)
  local xs, ys, unpack_call = {}, {}, cmsgpack.unpack
  local calls = redis.call('LRANGE', HOLDS .. 'calls:' .. name, 0, -1)
  for i = 1, #calls do xs[i], ys[i] = unpack_call(calls[i]) end
  return xs, ys
end

-- The fit that serves a customer (nil for none), its window's name, and whether it is their own.
local function serving_fit(name, customer)
  if customer then
    local own_name = name .. '\t' .. customer
    local own = read_record(HOLDS .. FIT .. own_name)
    if own and own.calls >= OWN_AFTER_CALLS then return own, own_name, true end
  end
  return read_record(HOLDS .. FIT .. name), name, false
end
