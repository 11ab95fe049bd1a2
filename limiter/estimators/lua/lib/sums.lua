-- The input estimator's rolling window, as sums over two blocks of calls: the one being filled, and the one before.
-- A block lists the sums of a row's values, then the weighted sums of their products (the lower triangle, by rows).
-- input:sums:<key>\t<model>  record: calls, id (of the last call), filling, filled, and for wild counts
--                            wild (how many lately) and restarted
-- Each server has its own of these and of the other input keys (see apart.lua).
-- Uses: apart
local function input_prefix(server)
  return prefix_for(server) .. 'input:'
end

local function sums_key(prefix, model, key)
  return prefix .. 'sums:' .. key .. '\t' .. model
end

local function window_sums(record)
  if not record.filled then return record.filling end
  local sums = {}
  for i, value in ipairs(record.filled) do sums[i] = value + (record.filling[i] or 0) end
  return sums
end
