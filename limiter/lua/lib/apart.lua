-- Keeping apart the quotas of each endpoint, and the sizes learned from each server.
-- The first to write has the keys under P itself. That is also where data lies that was stored with no endpoint.
-- Keys: first:<kind>  the name of the first; `kind` is 'endpoint' or 'server'

local first_of = {}

-- The start of the keys that belong to `name`.
local function prefix_for(kind, name, is_writing)
  first_of[kind] = first_of[kind] or redis.call('GET', P .. 'first:' .. kind)
  if is_writing and not first_of[kind] then
    redis.call('SET', P .. 'first:' .. kind, name)
    first_of[kind] = name
  end
  return (first_of[kind] or name) == name and P or P .. 'at:' .. name .. '\t'
end
