-- One quota's shared state, and the limits in force. A quota is named by {model, endpoint}.
-- Keys: pacer:<model>  the state, as one MessagePack value
--       pacer-spend    the spend meter, which all of an endpoint's models share
--       pacer-parked   sorted set of models by the time until which they send nothing; the broker skips them
--       Each endpoint has its own of these and of the meters' keys (see apart.lua).
--       So has each further account at an endpoint, such as a caller's own key. Its keys expire.
-- Uses: apart

local FOREVER_US = 2 ^ 53
-- What a call is taken to generate before any has been answered.
local COLD_OUTPUT = 1024
local FILE_ABANDONED_US, ACCOUNT_KEPT_S = 60e6, 86400
-- By key, so that a script decodes each state once.
local pacer_states = {}

local function pacer_load(quota, account)
  local model, prefix = quota[1], prefix_for(quota[2] .. (account and '#' .. account or ''))
  local key = prefix .. 'pacer:' .. model
  if not pacer_states[key] then
    local packed = redis.call('GET', key)
    pacer_states[key] = packed and cmsgpack.unpack(packed)
      or {model = model, meters = {}, override = {}, learned = {}, means = {}, day_end_us = 0}
    pacer_states[key].prefix, pacer_states[key].account = prefix, account
  end
  return pacer_states[key]
end

local function pacer_write(state)
  local spend = state.meters.spend
  if spend and spend.is_shared then redis.call('SET', state.prefix .. 'pacer-spend', cmsgpack.pack(spend)) end
  state.meters.spend = nil
  redis.call('SET', state.prefix .. 'pacer:' .. state.model, cmsgpack.pack(state))
  if not state.account then return end
  for _, key in ipairs({'pacer:', 'pacer-window:tpm:', 'pacer-window:rpm:'}) do
    redis.call('EXPIRE', state.prefix .. key .. state.model, ACCOUNT_KEPT_S)
  end
  for _, key in ipairs(spend and {'pacer-spend', 'pacer-window:spend:'} or {}) do
    redis.call('EXPIRE', state.prefix .. key, ACCOUNT_KEPT_S)
  end
end

local function pacer_save(state)
  AT_END[state] = pacer_write
end

-- The operator's word, else the file's; lowered for a while to what the provider said in a 429.
local function pacer_limit(state, name)
  local limit, learned = state.override[name] or state.file[name], state.learned[name]
  if learned and learned.until_us > NOW_US then return math.min(limit or learned.value, learned.value) end
  return limit
end

-- The tokens that a window may have: the limit, or with `tpm = "auto"` what the provider has been found to take.
local function pacer_tpm(state)
  return pacer_limit(state, 'tpm') or math.floor(state.control.rate * state.file.window_us / 1e6)
end

-- Why nothing may be sent now, and until when.
local function pacer_stopped(state)
  if state.paused then return 'operator', FOREVER_US end
  if state.pause and state.pause.until_us > NOW_US then return state.pause.reason, state.pause.until_us end
  local rpd = pacer_limit(state, 'rpd')
  if rpd and state.day_end_us > NOW_US and state.day_calls >= rpd then return 'daily', state.day_end_us end
end

local function pacer_post_parking(state)
  if state.account then return end
  local reason, until_us = pacer_stopped(state)
  if reason then
    redis.call('ZADD', state.prefix .. 'pacer-parked', until_us, state.model)
  else
    redis.call('ZREM', state.prefix .. 'pacer-parked', state.model)
  end
end

-- The fleet follows one file: the newest among those that running processes have.
local function pacer_offer(state, file)
  local old = state.file
  if old and old.id == file.id then
    old.written_us, state.file_seen_us = math.max(old.written_us, file.written_us), NOW_US
  elseif not old or file.written_us > old.written_us or NOW_US - state.file_seen_us > FILE_ABANDONED_US then
    if file.written_us > (state.override_us or 0) then state.override = {} end
    if old and file.tpm and file.tpm ~= old.tpm then state.control = nil end
    state.file, state.file_seen_us, state.learned = file, NOW_US, {}
    pacer_post_parking(state)
  end
end

local function pacer_day_end(midnights_us)
  for _, midnight_us in ipairs(midnights_us) do
    if midnight_us > WALL_US then return midnight_us - WALL_US + NOW_US end
  end
  return NOW_US + 3600e6
end
