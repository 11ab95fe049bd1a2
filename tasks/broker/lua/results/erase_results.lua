-- Of some results, erase those that carry a customer's mark. Safe to repeat.
-- Keys:      Celery's results, and see lib/erase.lua
-- Arguments: keys, mark, dry (only count), and those of lib/erase.lua
-- Reply:     {count}
-- Uses: celery, erase
local count = 0
for _, key in ipairs(A.keys) do
  if celery_customer_mark(key) == A.mark then
    count = count + 1
    if not A.dry then erase_task(key:sub(#A.result_prefix + 1), A) end
  end
end
return {count = count}
