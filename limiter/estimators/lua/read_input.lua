-- Read what has been learned under one key.
-- Keys:      see lib/sums.lua
-- Arguments: server, model, key
-- Reply:     sums, unless nothing is learned
-- Uses: records, sums
local record = read_record(sums_key(input_prefix(A.server), A.model, A.key))
return { sums = record and window_sums(record) or nil }
