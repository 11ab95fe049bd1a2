-- A slot is one booked call. Its record makes booking and correcting safe to repeat.
-- Keys: pacer-slot:<id>  MessagePack {start_us, probe, expected = {meter: amount}, counted = {meter: amount},
--       day_end_us, stated (its input, if it came with no cautious size), kind,
--       offset (the tokens booked before it), turn = {key, customer, tokens, share}}
-- Uses: pacer_meter

-- Under this name a quota's means keep the relative error of the inputs that callers state.
local STATED_ERROR = 'plain_error'

local function slot_read(id)
  local packed = redis.call('GET', P .. 'pacer-slot:' .. id)
  return packed and cmsgpack.unpack(packed)
end

-- Replace the slot's estimates with true amounts, counted at `at_us`, and forget the slot.
local function slot_close(state, id, slot, amounts, at_us, keep_timestamp)
  for name, expected in pairs(slot.expected) do
    local amount = amounts[name] or expected
    local step_us = meter_open(state, name).step_us
    if math.floor(at_us / step_us) == math.floor(slot.start_us / step_us) then
      meter_add(state, name, at_us, amount - slot.counted[name])
    else
      meter_add(state, name, slot.start_us, -slot.counted[name])
      meter_add(state, name, at_us, amount)
    end
    if not keep_timestamp and pacer_limit(state, name) then meter_move(state, name, amount - expected) end
  end
  history_add(state, slot.start_us, 'tokens', (amounts.tpm or slot.expected.tpm) - slot.expected.tpm)
  redis.call('DEL', P .. 'pacer-slot:' .. id)
end

-- The provider did not count this call.
local function slot_undo(state, id, slot, keep_timestamp)
  slot_close(state, id, slot, {tpm = 0, rpm = 0, spend = 0}, slot.start_us, keep_timestamp)
  if slot.day_end_us == state.day_end_us then state.day_calls = state.day_calls - (slot.requests or 1) end
end
