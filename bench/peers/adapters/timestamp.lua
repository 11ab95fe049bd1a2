-- KEYS[1]: when the next call may start, in microseconds.
-- ARGV[1]: this call's share of a minute, in microseconds.
-- Reply: microseconds to wait.
local time = redis.call('TIME')
local now_us = time[1] * 1e6 + time[2]
local start_us = math.max(now_us, tonumber(redis.call('GET', KEYS[1])) or 0)
redis.call('SET', KEYS[1], string.format('%d', start_us + ARGV[1]))
return start_us - now_us
