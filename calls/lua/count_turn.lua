-- Space countTokens calls evenly across the fleet. A repeat only wastes a turn.
-- Keys:      count-pacer:<model>\t<endpoint>  the time of the next turn, in microseconds
-- Arguments: quota, gap_us, longest_wait_us
-- Reply:     {wait_us}, or {} when the next turn is too far off
local key = P .. 'count-pacer:' .. table.concat(A.quota, '\t')
local turn_us = math.max(tonumber(redis.call('GET', key) or 0), NOW_US)
if turn_us - NOW_US > A.longest_wait_us then return end
redis.call('SET', key, turn_us + A.gap_us, 'EX', 120)
return {wait_us = turn_us - NOW_US}
