-- Adds to `record` how long a lease still runs (lease_us), or how long its message is still delayed (delay_us).
-- Keys: queue-leases, queue-delayed (see queue.lua)

local function with_lease_times(record, lease)
  for field, set in pairs({lease_us = 'queue-leases', delay_us = 'queue-delayed'}) do
    local at_us = lease and redis.call('ZSCORE', P .. set, lease)
    record[field] = at_us and at_us - NOW_US or nil
  end
  return record
end
