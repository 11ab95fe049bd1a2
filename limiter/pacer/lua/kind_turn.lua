-- Space the calls of a kind that is backing off. A repeat only wastes a turn.
-- Keys:      see lib/pacer_kind.lua
-- Arguments: quota, kind, give_up_us
-- Reply:     {} to go on; else with stop, the last refusal's reason, detail and status, and one of:
--            has_turn and wait_us (sleep, then go on), wait_us (ask again then), is_hopeless
-- Uses: pacer_kind
local LONGEST_SLEEP_US = 500e3
local state = pacer_load(A.quota)
local kind = kind_read(state, A.kind)
if not kind then return end
local wait_us = math.max(kind.next_us - NOW_US, 0)
local reply = {stop = true, reason = kind.reason, detail = kind.detail, status = kind.status, wait_us = wait_us}
if wait_us > LONGEST_SLEEP_US then
  reply.is_hopeless = kind.alone_us >= A.give_up_us
  return reply
end
kind.next_us, reply.has_turn = NOW_US + wait_us + kind.gap_us, true
kind_save(state, A.kind, kind)
return wait_us > 0 and reply or nil
