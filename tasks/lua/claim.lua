-- Become the one delivery that works on a task, or learn why not.
-- Keys:      call:<task>  hash: owner (a lease), hold, sent, tries, outcome, closed
--            queue-leases (read), and the task's Celery result (read)
-- Arguments: task, owner, hold (the id that this delivery will reserve under), publication, result_key, ttl_ms
-- Reply:     {tries} to go on, else with stop and one of:
--            busy (a live worker has it), outcome (it ended, but was not acknowledged), finished,
--            orphan and sent (a dead worker's hold, to be ended first)
local key = P .. 'call:' .. A.task
local owner, hold, sent, tries, outcome, closed =
  unpack(redis.call('HMGET', key, 'owner', 'hold', 'sent', 'tries', 'outcome', 'closed'))
local reply = {stop = true, tries = tries or nil}

local function has_final_result()
  local status = redis.call('GETRANGE', A.result_key, 0, 31):match('"status": ?"(%u+)"')
  return status == 'SUCCESS' or status == 'FAILURE' or status == 'REVOKED'
end

if owner and owner ~= A.owner and redis.call('ZSCORE', P .. 'queue-leases', owner) then
  reply.busy = true
  return reply
elseif outcome then
  reply.outcome = outcome
elseif hold and hold ~= A.hold then
  reply.orphan, reply.sent = hold, sent ~= false
elseif closed == A.publication or has_final_result() then
  reply.finished = true
  if not owner then return reply end
else
  reply.stop, hold = nil, A.hold
end

if hold then redis.call('HSET', key, 'owner', A.owner, 'hold', hold) else redis.call('HSET', key, 'owner', A.owner) end
redis.call('PEXPIRE', key, A.ttl_ms)
return reply
