-- Hold back a kind of call whose breaker is open, and space one that is slowed. A repeat only wastes a turn.
-- Keys:      see lib/pacer_kind.lua
-- Arguments: quota, file, account, kind, tokens (weighted), give_up_us
-- Reply:     {} to go on; else with stop, the last refusal's detail and status, and one of:
--            has_turn and wait_us (sleep, then go on), wait_us (ask again then), is_hopeless
-- Uses: pacer_kind
local LONGEST_SLEEP_US, PROBE_ALONE_US = 500e3, 500e3
local state = pacer_load(A.quota, A.account)
pacer_offer(state, A.file)
route_advance(state)
local kind = kind_open(pacer_load(A.quota), state, A.kind)
local pause, rate = kind.pause, kind.control.rate
if not (pause or rate) then return end
local wait_us = math.max(kind.next_us - NOW_US, pause and pause.until_us - NOW_US or 0, 0)
local reply = {stop = true, detail = kind.detail, status = kind.status, wait_us = wait_us}
if wait_us > LONGEST_SLEEP_US or pause and wait_us > 0 then
  reply.is_hopeless = pause and (pause.alone_us or -1) >= A.give_up_us
  return reply
end
local gap_us = PROBE_ALONE_US
if not pause then
  local tokens, drain_s = rate_take(kind.control, A.tokens)
  gap_us = math.min((tokens / rate + drain_s) * 1e6, state.file.window_us)
end
kind.next_us, reply.has_turn = NOW_US + wait_us + gap_us, true
kind_save(kind)
return wait_us > 0 and reply or nil
