-- Report on one segment, under each entitlement that has it.
-- Keys:      see lib/windows.lua
-- Arguments: server, segment
-- Reply:     fits: the segment's records
-- Uses: windows
open_windows(A.server)
local fits = {}
for _, scope in ipairs(redis.call('ZREVRANGE', HOLDS .. 'scopes', 0, 99)) do
  local fit = read_record(HOLDS .. FIT .. scope .. '\t' .. A.segment)
  if fit then table.insert(fits, fit) end
end
return { fits = fits }
