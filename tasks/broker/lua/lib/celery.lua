-- Reading Celery's results without decoding them, since one can be megabytes long.
-- tests/celery/test_contracts.py checks that they are still written so.
-- Uses: task

local FINAL_STATES = {SUCCESS = true, FAILURE = true, REVOKED = true}

-- The state that a result's text begins with.
local function celery_state_in(text)
  return text:match('^{"status": ?"(%u+)"')
end

local function celery_state(id)
  return celery_state_in(redis.call('GETRANGE', RESULT_PREFIX .. id, 0, 31))
end

-- A task that keeps nothing has no result, which spares most tasks the read.
local function celery_is_revoked(task)
  return task.state.kept and celery_state(task.id) == 'REVOKED' or nil
end

-- Whether the task has a final result, and the fingerprint of the request that it answers, if backend.py added one.
local function celery_result(id)
  if not FINAL_STATES[celery_state(id) or ''] then return false end
  return true, redis.call('GETRANGE', RESULT_PREFIX .. id, -128, -1):match('"tokenpace_request": "(%x+)"')
end

-- A failure that any Celery app can read. `error` is Celery's JSON for it.
local function celery_failure(id, error, request)
  local start = '{"status": "FAILURE", "result": %s, "traceback": null, "children": [], "task_id": %s%s}'
  return start:format(error, cjson.encode(id), request and ', "tokenpace_request": "' .. request .. '"' or '')
end
