-- Report on one segment, under each entitlement that has it.
-- Keys:      see lib/windows.lua
-- Arguments: segment
-- Reply:     lines: the segment's records
-- Uses: windows
local lines = {}
for _, scope in ipairs(redis.call('ZREVRANGE', HOLDS .. 'scopes', 0, 99)) do
  local line = read_record(HOLDS .. 'line:' .. scope .. '\t' .. A.segment)
  if line then table.insert(lines, line) end
end
return { lines = lines }
