-- Tokens as credits. A model's rates are {input, cached, output}, in credits a token. With no rates a token counts 1.
-- Uses: policy

-- Rates such as 0.1 are not exact in a double, and the error must not round a charge up.
local RATE_ERROR = 1e-6

function Ledger.is_free(rates)
  return math.max(unpack(rates)) == 0
end

-- `tokens` is {input, cached, output, thinking}.
function Ledger.charge_for(rates, tokens)
  local cached = math.min(tokens[2], tokens[1])
  local input = (tokens[1] - cached) * rates[1] + cached * rates[2]
  return math.ceil(input + (tokens[3] + tokens[4]) * rates[3] - RATE_ERROR)
end

-- For a call that has yet to be made: its `input` at the dearer input rate, and the rest at the dearest of all.
function Ledger.units_of(rates, tokens, input)
  if not rates then return tokens end
  input = math.min(input or 0, tokens)
  return math.ceil(input * math.max(rates[1], rates[2]) + (tokens - input) * math.max(unpack(rates)) - RATE_ERROR)
end

-- The other way, to price and learn from an amount that was given in credits.
function Ledger.tokens_of(rates, units, input)
  if not rates or Ledger.is_free(rates) then return units end
  local input_units = Ledger.units_of(rates, input or 0, input)
  if units < input_units then return math.ceil(input * units / input_units) end
  return (input or 0) + math.ceil((units - input_units) / math.max(unpack(rates)))
end
