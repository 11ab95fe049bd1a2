-- Keeping apart the quotas of each endpoint, and the sizes learned from each server.
-- Keys: at:<name>\t...  all that belongs to the endpoint or server of that name

-- The start of the keys that belong to `name`.
local function prefix_for(name)
  return P .. 'at:' .. name .. '\t'
end
