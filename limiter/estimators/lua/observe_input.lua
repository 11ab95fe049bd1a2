-- Learn from the provider's count of one request. A repeat that arrives after other calls counts a true row twice,
-- which does no harm.
-- Keys:      see lib/sums.lua; input:<group>:<model>, the index of a group's keys; input:live:<model>, live error
-- Arguments: server, id, model, keys (group: key), row (the sizes, then the true count), weight, estimated (optional),
--            rough (tokens for each size), wild (a factor), max_keys, ttl_s
-- Reply:     sums (key: sums) where the caller should fit again; full if a key found no room
-- Takes if given: settled
-- Uses: records, sums
local BLOCK_CALLS, LIVE_DECAY = 96, 1 - 1 / 256
local WILD_DECAY, WILD_SKIPPED, WILD_SLACK = 0.97, 1.5, 32
-- The size that is 1 in every row.
local CALLS_AT = 6
local row, reply, was_skipped = A.row, {}, false
local tokens = row[#row]
if SHARED.settled and SHARED.settled.is_repeat or tokens <= 0 then return reply end
local prefix = input_prefix(A.server)

local function add_row(block)
  local at = #row
  for i = 1, #row do
    block[i] = (block[i] or 0) + row[i]
    local weighted = A.weight * row[i]
    for j = 1, i do
      at = at + 1
      block[at] = (block[at] or 0) + weighted * row[j]
    end
  end
end

local function is_far_from(expected)
  return math.max(tokens, expected) > A.wild * math.min(tokens, expected) + WILD_SLACK
end

-- A count far from both the window's rate and the estimate is left out, unless such counts keep coming.
local function skips(record)
  local sums, size, total = window_sums(record), 0, 0
  for i, rate in ipairs(A.rough) do size, total = size + rate * row[i], total + rate * sums[i] end
  local lately = (record.wild or 0) * WILD_DECAY
  record.wild = lately
  if not is_far_from(sums[#row] * size / total) or A.estimated and not is_far_from(A.estimated) then return false end
  record.wild = lately + 1
  if lately < WILD_SKIPPED then return true end
  -- They outnumber what the window holds, so it was the first count that was wild.
  if sums[CALLS_AT] <= 2 and not record.restarted then record.filling, record.restarted = {}, true end
  return false
end

-- A new set of declarations comes back at each turn of its conversation, so a miss on one is put right at once.
local is_news = #row > CALLS_AT + 1 and A.estimated and math.abs(A.estimated - tokens) > 0.1 * tokens

local function forget(key) drop_record(sums_key(prefix, A.model, key)) end

for group, key in pairs(A.keys) do
  local index = prefix .. group .. ':' .. A.model
  local record = read_record(sums_key(prefix, A.model, key))
  if record and record.id == A.id then return reply end
  -- Caches come and go, so the one least lately used always makes way.
  if record or has_room(index, key, A.max_keys, group == 'cached' and 0 or 86400, forget) then
    local is_skipped = record and skips(record)
    was_skipped = was_skipped or is_skipped
    record = record or { calls = 0, filling = {} }
    if record.calls > 0 and record.calls % BLOCK_CALLS == 0 then record.filled, record.filling = record.filling, {} end
    record.calls, record.id = record.calls + 1, A.id
    if not is_skipped then add_row(record.filling) end
    write_record(sums_key(prefix, A.model, key), record, A.ttl_s)
    mark_used(index, key, A.ttl_s)
    if record.calls <= 16 or record.calls % 8 == 0 or is_news then
      reply.sums = reply.sums or {}
      reply.sums[key] = window_sums(record)
    end
  else
    reply.full = true
  end
end

local live_key = prefix .. 'live:' .. A.model
local live = read_record(live_key) or { calls = 0, checked = 0, error = 0, estimated = 0, counted = 0 }
live.calls = live.calls + 1
if A.estimated and not was_skipped then
  live.checked = live.checked * LIVE_DECAY + 1
  live.error = live.error * LIVE_DECAY + math.abs(A.estimated - tokens) / tokens
  live.estimated = live.estimated * LIVE_DECAY + A.estimated
  live.counted = live.counted * LIVE_DECAY + tokens
end
write_record(live_key, live, A.ttl_s)
return reply
