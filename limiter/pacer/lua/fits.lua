-- Can a call of this size ever be sent? Changes nothing but the record of the quota.
-- Keys:      see lib/pacer_state.lua
-- Arguments: quota, account, file (the caller's quota), tokens
-- Reply:     {in_force} (the token quota), and with stop and tpm if the call is larger
-- Uses: pacer_route
local state = pacer_load(A.quota, A.account)
pacer_offer(state, A.file)
route_advance(state)
local tpm = pacer_tpm(state)
if A.tokens > (pacer_limit(state, 'tpm') or math.huge) then return {stop = true, tpm = tpm, in_force = tpm} end
return {in_force = tpm}
