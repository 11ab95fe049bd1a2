-- Which of a scope's recent calls failed, in the order in which they were sent. It uses no keys and no clock.
-- Calls are numbered as they leave. One that has not failed counts as passed, since its answer may take minutes.
-- Marks are {text (one character for each call), last (the number of the last character's call)}.

local MARKS_KEPT, PASSED, FAILED = 200, '.', 'x'

local function marks_new()
  return {text = '', last = 0}
end

-- Notes a failure. Failures may come in any order.
local function marks_add(marks, number)
  local text, at = marks.text, #marks.text - marks.last + number
  if number > marks.last then
    text = text .. PASSED:rep(math.min(number - marks.last - 1, MARKS_KEPT)) .. FAILED
    marks.text, marks.last = text:sub(-MARKS_KEPT), number
  elseif at >= 1 then
    marks.text = text:sub(1, at - 1) .. FAILED .. text:sub(at + 1)
  end
end

-- The marks of the calls after number `after`, up to the end of the run of failures that has call `number`.
local function marks_between(marks, after, number)
  local before = marks.last - #marks.text
  if number <= math.max(after, before) then return '' end
  local next_pass = marks.text:find(PASSED, number - before, true) or 0
  return marks.text:sub(math.max(after - before, 0) + 1, next_pass - 1)
end

-- How many calls in a row have failed around call `number`, among those after number `after`.
local function marks_run(marks, after, number)
  return #marks_between(marks, after, number):reverse():match('^' .. FAILED .. '*')
end

-- The evidence that the share of failures has risen from `usual` to `suspected`, as a log likelihood ratio (CUSUM).
local function marks_evidence(marks, after, number, usual, suspected)
  local for_failure, for_pass = math.log(suspected / usual), math.log((1 - suspected) / (1 - usual))
  local evidence = 0
  for passes in marks_between(marks, after, number):gmatch('(%' .. PASSED .. '*)' .. FAILED) do
    evidence = math.max(evidence + #passes * for_pass, 0) + for_failure
  end
  return evidence
end
