-- Can a call of this size ever be sent? Changes nothing but the record of the quota.
-- Keys:      see lib/pacer_state.lua
-- Arguments: quota, file (the caller's quota), tokens
-- Reply:     {in_force} (the token quota), and with stop and tpm if the call is larger
-- Uses: pacer_state
local state = pacer_load(A.quota)
pacer_offer(state, A.file)
local tpm = pacer_limit(state, 'tpm')
if A.tokens > tpm then return {stop = true, tpm = tpm, in_force = tpm} end
return {in_force = tpm}
