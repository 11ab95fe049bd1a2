-- Working on a Redis that is full.
-- Keys: clock  see chain.lua; it is left as it is

-- A full Redis lets a script go on writing if its first write adds nothing. A server that takes no writes refuses this
-- one too, and can still be read.
local function write_though_full()
  redis.pcall('HDEL', P .. 'clock', '')
end
