-- Take or renew the right to run the regression, or give it up.
-- Keys:      see lib/windows.lua
-- Arguments: server, owner, ttl_ms (nil to give it up)
-- Reply:     held
-- Uses: windows
open_windows(A.server)
local owner = redis.call('GET', HOLDS .. 'lease')
if owner and owner ~= A.owner then return { held = false } end
if A.ttl_ms then
  redis.call('SET', HOLDS .. 'lease', A.owner, 'PX', A.ttl_ms)
else
  redis.call('DEL', HOLDS .. 'lease')
end
return { held = A.ttl_ms ~= nil }
