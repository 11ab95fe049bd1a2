-- Note how full Redis is, which some servers let only a client ask. It works on one that is full or takes no writes.
-- Keys:      see lib/memory.lua
-- Arguments: used, limit, and optionally mark with rank
-- Reply:     {queued, unread, read, is_full (for everybody), largest_answer, over = [name, how many seconds ago, ...]},
--            and for a mark, room (to queue)
-- Uses: memory, full
local all, over = memory_account(), {}
all.limit, all.other, all.measured_us = A.limit, A.used - all.queued - all.unread - all.read, NOW_US
all.needed = memory_needed()
write_though_full()
redis.pcall('HSET', MEMORY, 'all', cmsgpack.pack(all))
for i, each in ipairs(redis.call('ZREVRANGE', P .. 'memory-over', 0, 99, 'WITHSCORES')) do
  over[i] = i % 2 == 0 and (NOW_US - each) / 1e6 or each
end
return {
  queued = all.queued, unread = all.unread, read = all.read, over = over, largest_answer = LARGEST_ANSWER * all.limit,
  room = A.mark and memory_room_to_queue(A.mark, A.rank), is_full = memory_room(0, 1) < 0,
}
