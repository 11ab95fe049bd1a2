-- Where the event stream begins. Erasing a customer leaves gaps in it, so its length does not tell.

-- The seq of the last event before the oldest that is kept.
local function last_dropped()
  local oldest = redis.call('XRANGE', P .. 'events', '-', '+', 'COUNT', 1)[1]
  return oldest and oldest[2][2] - 1 or tonumber(redis.call('GET', P .. 'events:seq') or 0)
end
