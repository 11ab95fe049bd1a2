-- The fit that predicts a hold: fixed + slope x basis. `xs` are the bases of settled calls and `ys` what they used.

-- The least-squares slope, and how far to trust it over `expected`: 0 if chance explains the gap, 1 for an exact fit.
local function mean_slope(xs, ys, mean_x, mean_y, expected)
  local n, xx, xy, yy = #xs, 0, 0, 0
  for i = 1, n do
    local x, y = xs[i] - mean_x, ys[i] - mean_y
    xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
  end
  if n < 3 or xx <= 1e-12 * mean_x * mean_x then return expected, 0 end
  local slope = xy / xx
  local unexplained = yy - slope * xy
  if unexplained <= 1e-12 * yy then return slope, 1 end
  -- About the 99.5th percentile of Student's t.
  local critical = 2.6 + 6 / (n - 2) + 30 / (n - 2) ^ 3
  local chance = critical ^ 2 * unexplained / (n - 2) / xx
  return slope, math.max(0, 1 - chance / (slope - expected) ^ 2)
end

-- The value that a next one stays under with probability `quantile`. Sorts `values`.
local function next_quantile(values, quantile)
  table.sort(values)
  local n = #values
  local rank = math.max(quantile * (n + 1), 1)
  if rank < n then
    local below = math.floor(rank)
    return values[below] + (rank - below) * (values[below + 1] - values[below])
  end
  -- Too few to reach that far: go on past the largest, along an exponential tail as wide as their scatter.
  local mean, squares = 0, 0
  for i = 1, n do mean = mean + values[i] / n end
  for i = 1, n do squares = squares + (values[i] - mean) ^ 2 end
  local scatter = math.sqrt(squares / math.max(n - 1, 1)) * (1 + 2 / n)
  return values[n] + scatter * math.max(0, -math.log((1 - quantile) * (n + 1)))
end

-- Set the fit's fields in `fit`. `in_tokens` says that the basis may be part of the amount. A customer's fit
-- keeps the slope of `pooled`, the segment's, until their own calls show another.
local function refit(fit, xs, ys, quantile, in_tokens, pooled)
  local n, sum_x, sum_y, low, high, least, ratio = #xs, 0, 0, math.huge, 0, math.huge, math.huge
  for i = 1, n do
    local x, y = xs[i], ys[i]
    sum_x, sum_y = sum_x + x, sum_y + y
    if x < low then low = x end
    if x > high then high = x end
    -- A call that used nothing failed, and says nothing of how the amount is made up.
    if y > 0 and y - x < least then least = y - x end
    if y > 0 and y < ratio * x then ratio = y / x end
  end
  -- An estimated input can exceed the true total now and then, so judge by the sums.
  local includes_basis = in_tokens and sum_y >= 0.9 * sum_x
  local prior = (includes_basis or sum_x == 0) and 1 or sum_y / sum_x
  local expected = prior
  if pooled and (pooled.least_extra ~= nil) == includes_basis then prior, expected = pooled.slope, pooled.mean_slope end
  local slope, trust = mean_slope(xs, ys, sum_x / n, sum_y / n, expected)
  fit.mean_slope = expected + trust * (slope - expected)
  fit.simple_slope = math.max(prior + trust * (slope - prior), 0)
  fit.slope = fit.regressed_slope or fit.simple_slope
  local rests = {}
  for i = 1, n do rests[i] = ys[i] - fit.slope * xs[i] end
  fit.fixed = next_quantile(rests, quantile)
  fit.samples, fit.low, fit.high = n, low, high
  fit.least_extra = includes_basis and (least < math.huge and least or 0) or nil
  fit.least_ratio = includes_basis and ratio < math.huge and ratio or nil
end

-- Outside the sizes seen, a slope is not taken at its word: the amount at most keeps in proportion to the basis.
-- Where the amount includes the basis, no more of it than in the leanest call is sure to grow with the basis.
local function fit_value(fit, x)
  local nearest = math.min(math.max(x, fit.low), fit.high)
  local value = fit.fixed + fit.slope * nearest
  if x ~= nearest then
    local slope = nearest > 0 and math.min(fit.slope, value / nearest) or fit.slope
    if x > nearest and fit.least_extra then slope = math.max(math.min(slope, fit.least_ratio or slope), 1) end
    value = value + slope * (x - nearest)
  end
  if fit.least_extra then value = math.max(value, x + fit.least_extra) end
  -- The allowance keeps rounding error from adding one to an exact answer.
  return math.min(math.max(math.ceil(value - 1e-6), 0), 1e13)
end
