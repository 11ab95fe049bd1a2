-- Become the one delivery that works on a task, or learn why not.
-- Keys:      call:<task>  hash: owner (a lease), request (a fingerprint), hold, sent, tries, outcome, closed,
--                         erased (see lib/erase.lua).
--                         It has no expiry while a delivery works on it, however long that waits.
--            queue-leases, task-request:<task> (see put.lua), and the task's Celery result (all read)
-- Arguments: task, owner, fingerprint, hold (the id that this delivery will reserve under), publication, result_key
-- Reply:     {tries} to go on, else with stop and one of:
--            busy (another delivery has it), outcome (it ended, but was not acknowledged), finished,
--            taken (the id now belongs to another request), orphan (a dead worker's hold, to be ended first)
--            with sent (its request's tokens, if that had left)
-- Uses: celery
local key = P .. 'call:' .. A.task
local owner, request, hold, sent, tries, outcome, closed, erased =
  unpack(redis.call('HMGET', key, 'owner', 'request', 'hold', 'sent', 'tries', 'outcome', 'closed', 'erased'))
if erased then return {stop = true, finished = true} end
local reply = {stop = true, tries = tries or nil}
local has_ended, answers = celery_result(A.result_key)
answers = answers or redis.call('GET', P .. 'task-request:' .. A.task)

local is_owned = owner and owner ~= A.owner and redis.call('ZSCORE', P .. 'queue-leases', owner)
-- What another request under this id left is for that request's own message to deal with.
local is_foreign = request and request ~= A.fingerprint
if answers and answers ~= A.fingerprint and (is_foreign or not (hold or outcome)) then
  reply.taken = true
  return reply
elseif is_owned or is_foreign and (hold or outcome) then
  reply.busy = true
  return reply
elseif outcome then
  reply.outcome = outcome
elseif hold and hold ~= A.hold then
  reply.orphan, reply.sent = hold, tonumber(sent)
elseif closed == A.publication or has_ended then
  reply.finished = true
  if not owner then return reply end
else
  reply.stop, hold = nil, A.hold
end

if hold then
  redis.call('HSET', key, 'owner', A.owner, 'request', A.fingerprint, 'hold', hold)
else
  redis.call('HSET', key, 'owner', A.owner, 'request', A.fingerprint)
end
redis.call('PERSIST', key)
return reply
