-- Redis's memory, and each customer's share of it.
-- A customer may keep several times what is still free below their lane's ceiling (Choudhury and Hahne's dynamic
-- thresholds). So one who is alone can use most of Redis, and there is always room for one who keeps little.
-- Keys: memory       hash of MessagePack accounts, in bytes. 'c<mark>' is a customer's (see task.lua), and 'all' is
--                    their sum. An account is {queued, unread, promised (to calls under way), read, last (the size of
--                    its latest result)}. 'all' also has the latest reading: limit, other (what no account explains)
--                    measured_us, and needed (see memory_needed).
--       memory-over  sorted set of "refused\t<customer>" and "held\t<customer>", by when that last happened

local MEMORY = P .. 'memory'
-- By the rank of the lane.
local TIMES_FREE, CEILINGS = {[0] = 15, 7, 7}, {[0] = 0.8, 0.8, 0.7}
-- Shares of the limit: where read results go, the most for one message and for one answer, and where no call starts.
local TIGHT, LARGEST_MESSAGE, LARGEST_ANSWER, BRIM = 0.5, 0.2, 0.5, 0.9
-- Unread answers that take less than this share are not what fills Redis.
local HARMLESS = 0.05
local OVER_KEPT_US = 60e6
local accounts = {}

-- What a value takes. Redis's allocator has four sizes for each doubling.
local function memory_taken(bytes)
  local step = 2 ^ math.max(select(2, math.frexp(bytes + 8)) - 3, 4)
  return math.ceil((bytes + 8) / step) * step
end

local function write_account(entry)
  local account = entry.account
  if account.limit or account.queued + account.unread + account.promised + account.read > 0 then
    redis.call('HSET', MEMORY, entry.field, cmsgpack.pack(account))
  else
    redis.call('HDEL', MEMORY, entry.field)
  end
end

-- With no mark, the sum of all. An account that `changes` is written when the script ends.
local function memory_account(mark, changes)
  local field = mark and 'c' .. mark or 'all'
  if not accounts[field] then
    local packed = redis.call('HGET', MEMORY, field)
    local account = packed and cmsgpack.unpack(packed) or {queued = 0, unread = 0, promised = 0, read = 0}
    accounts[field] = {field = field, account = account}
  end
  if changes then AT_END[accounts[field]] = write_account end
  return accounts[field].account
end

-- What Redis will hold once the calls under way have their answers, less the results that it may drop.
local function memory_needed()
  local all = memory_account()
  return all.other + all.queued + all.unread + all.promised
end

-- How many more bytes a customer who keeps `kept` may add, beside any that `others` are about to.
local function memory_room(kept, rank, others)
  local free = CEILINGS[rank] * memory_account().limit - memory_needed() - (others or 0)
  return (TIMES_FREE[rank] * free - kept) / (TIMES_FREE[rank] + 1)
end

local function memory_room_to_queue(mark, rank, others)
  local account = memory_account(mark)
  return memory_room(account.queued + account.unread + account.promised, rank, others)
end

-- Whether a call may start whose answer will add `bytes` to the `own` that it has. Its customer's backlog does not
-- count against it, since that shrinks only if calls go on. Nor do their results if it `must_go_on`.
local function memory_has_room_to_answer(mark, rank, bytes, own, must_go_on)
  local all, account = memory_account(), memory_account(mark)
  -- An answer that could never fit is failed by the worker.
  if not all.limit or bytes + own > LARGEST_ANSWER * all.limit then return true end
  local answers = account.unread + account.promised
  return bytes <= memory_room(answers, rank) or all.unread + all.promised + bytes <= HARMLESS * all.limit
    or (must_go_on or answers <= own) and memory_needed() + bytes <= BRIM * all.limit
end

local function memory_note_over(what, customer)
  local key = P .. 'memory-over'
  -- A server that takes no writes must still give its refusal.
  if redis.pcall('ZADD', key, NOW_US, what .. '\t' .. customer) == 1 then
    redis.call('ZREMRANGEBYSCORE', key, '-inf', NOW_US - OVER_KEPT_US)
  end
  redis.pcall('PEXPIRE', key, OVER_KEPT_US / 1000)
end
