-- What an amount costs us, in nano-USD. nil is an unknown cost.
-- A tariff is {input tokens, their cost, cost of each further token}; an overhead is the credit's cost for one unit.
-- Uses: policy

function Ledger.tariff_cost(tariff, amount)
  return tariff and math.ceil(tariff[2] + math.max(0, amount - tariff[1]) * tariff[3])
end

function Ledger.unit_cost(nano_per_unit, amount)
  return nano_per_unit and math.floor(nano_per_unit * amount + 0.5)
end
