-- Remember which route gave some thought signatures. Safe to repeat.
-- Keys:      signatures, signatures:bulk  sorted sets of "<digest> <route>", by when they were given. A backfill has
--                                         its own, so that it cannot push out those of conversations.
-- Arguments: digests, route, is_bulk
-- Reply:     {}
local MOST = 200000
local key = P .. (A.is_bulk and 'signatures:bulk' or 'signatures')
for _, digest in ipairs(A.digests) do redis.call('ZADD', key, NOW_US, digest .. ' ' .. A.route) end
redis.call('ZREMRANGEBYRANK', key, 0, -MOST - 1)
