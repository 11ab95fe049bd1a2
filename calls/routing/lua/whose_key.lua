-- Note the keys that the deployment uses at an endpoint, and say whether a caller's key is one of them. Safe to repeat.
-- A deployment that has no key in any process's environment passes it in code, so then the first key is taken for it.
-- Keys:      usual-keys:<endpoint>  sorted set: the digests of keys from the environment, by when they are forgotten
--            first-key:<endpoint>   the digest of that first key
-- Arguments: endpoint, usual (digests), key (a digest, optional)
-- Reply:     {is_usual}
local USUAL_KEPT_S, FIRST_KEPT_S = 30 * 86400, 3600
local usual, first = P .. 'usual-keys:' .. A.endpoint, P .. 'first-key:' .. A.endpoint
for _, digest in ipairs(A.usual) do
  redis.call('ZADD', usual, NOW_US + USUAL_KEPT_S * 1e6, digest)
  redis.call('ZREMRANGEBYSCORE', usual, '-inf', NOW_US)
  redis.call('EXPIRE', usual, USUAL_KEPT_S)
end
if not A.key then return {is_usual = true} end
if redis.call('EXISTS', usual) == 1 then return {is_usual = redis.call('ZSCORE', usual, A.key) ~= false} end
if (redis.call('GET', first) or A.key) ~= A.key then return {is_usual = false} end
redis.call('SET', first, A.key, 'EX', FIRST_KEPT_S)
return {is_usual = true}
