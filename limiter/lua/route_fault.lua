-- What calls last met on a route that they then left for another. Safe to repeat.
-- Keys:      route-fault:<route>, which outlasts the longest gap between trials of such a route
-- Arguments: route, and to note a fault: cause
-- Reply:     {at, cause}, or {} if there has lately been none
local key = P .. 'route-fault:' .. A.route
if A.cause then redis.call('SET', key, cmsgpack.pack({at = WALL_US / 1e6, cause = A.cause}), 'EX', 40) end
local packed = redis.call('GET', key)
return packed and cmsgpack.unpack(packed) or {}
