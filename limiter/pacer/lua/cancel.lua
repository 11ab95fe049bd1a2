-- Give back a slot that was never used, and any room that its call had claimed. Takes effect once.
-- Keys:      see lib/
-- Arguments: quota, account, id
-- Reply:     {}
-- Uses: pacer_slot
local state, slot = pacer_load(A.quota, A.account), slot_read(A.id)
if not state.file then return end
route_advance(state)
if state.claim and state.claim.id == A.id then state.claim = nil end
if slot then slot_undo(state, A.id, slot) end
pacer_save(state)
