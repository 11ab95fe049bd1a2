-- Read the counts of failures. Changes nothing.
-- Keys:      see note_failure.lua
-- Arguments: span_us
-- Reply:     {counts = [[the bucket's start in seconds, model, cause, calls], ...]}
local counts = {}
for block = math.floor((WALL_US - A.span_us) / 600e6), math.floor(WALL_US / 600e6) do
  local fields = redis.call('HGETALL', P .. 'failure-counts:' .. block)
  for i = 1, #fields, 2 do
    local bucket, model, cause = fields[i]:match('^(%d+)\t(.*)\t(.*)$')
    if bucket * 10e6 > WALL_US - A.span_us then
      counts[#counts + 1] = {bucket * 10, model, cause, tonumber(fields[i + 1])}
    end
  end
end
return {counts = counts}
