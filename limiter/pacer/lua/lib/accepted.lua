-- The tokens that the provider has lately accepted, from which rate.lua estimates its ceiling. It uses no keys and no
-- clock. A call counts from when it leaves, until it is refused. Times are in seconds.
-- The record is {steps (the tokens of each half second, oldest first), step (the number of the newest)}.

local ACCEPTED_SPAN_S, ACCEPTED_STEP_S = 10, 0.5

local function accepted_add(accepted, at_s, tokens)
  local steps, step = accepted.steps, math.floor(at_s / ACCEPTED_STEP_S)
  local kept = ACCEPTED_SPAN_S / ACCEPTED_STEP_S + 1
  for _ = 1, math.min(step - accepted.step, kept) do
    steps[#steps + 1] = 0
    if #steps > kept then table.remove(steps, 1) end
  end
  accepted.step = math.max(accepted.step, step)
  local index = #steps - (accepted.step - step)
  if index >= 1 then steps[index] = steps[index] + tokens end
end

-- Tokens a second over the last `span_s`.
local function accepted_rate(accepted, now_s, span_s)
  accepted_add(accepted, now_s, 0)
  local steps, first = accepted.steps, #accepted.steps - span_s / ACCEPTED_STEP_S
  local sum = steps[first] * (1 - now_s / ACCEPTED_STEP_S % 1)
  for index = first + 1, #steps do sum = sum + steps[index] end
  return math.max(sum, 0) / span_s
end
