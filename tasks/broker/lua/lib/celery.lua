-- Reading Celery's JSON without decoding it, since a message or a result can be megabytes long.
-- tests/celery/test_contracts.py checks that Celery still writes it so.

local FINAL_STATES = {SUCCESS = true, FAILURE = true, REVOKED = true}

local function celery_state(key)
  return redis.call('GETRANGE', key, 0, 31):match('^{"status": ?"(%u+)"')
end

-- Whether the task has a final result, and the fingerprint of the request that it answers, if backend.py added one.
local function celery_result(key)
  if not FINAL_STATES[celery_state(key) or ''] then return false end
  return true, redis.call('GETRANGE', key, -128, -1):match('"tokenpace_request": "(%x+)"')
end

local function celery_customer_mark(key)
  return redis.call('GETRANGE', key, -160, -1):match('"tokenpace_customer": "(%x+)"')
end

local function celery_task_id(message)
  local _, first = message:find('"correlation_id": "', 1, true)
  return cjson.decode(message:match('^".-[^\\]"', first))
end
