-- A kind of call (a tool, a service tier, a key of its own) has a circuit of its own on each route.
-- Keys: pacer-circuit:<model>\t<kind>  MessagePack: the circuit, and next_us (its own timestamp)
--       pacer-kinds:<model>            sorted set of the kinds that have been refused, by when that last held
-- Uses: pacer_route

local KIND_KEPT_US = 600e6
-- By key, so that a script decodes each circuit once.
local kind_circuits = {}

local function kind_index(state)
  return state.prefix .. 'pacer-kinds:' .. state.model
end

local function kind_key(home, name)
  return home.prefix .. 'pacer-circuit:' .. home.model .. '\t' .. name
end

local function kind_limits(state)
  return {stated = rate_in_force(state.control, route_limits(state)), window_s = state.file.window_us / 1e6}
end

local function kind_write(kind)
  local kept_us = KIND_KEPT_US + math.max(kind.pause and kind.pause.until_us - NOW_US or 0, 0)
  redis.call('SET', kind.key, cmsgpack.pack(kind), 'PX', math.ceil(kept_us / 1000))
end

-- The kind's circuit, brought up to now. `home` is the state of the deployment's account, `state` the call's.
local function kind_open(home, state, name, answered_us)
  local key = kind_key(home, name)
  local packed = not kind_circuits[key] and redis.call('GET', key)
  local kind = kind_circuits[key] or packed and cmsgpack.unpack(packed) or {key = key, next_us = 0}
  kind_circuits[key] = kind
  circuit_advance(kind, kind_limits(state), NOW_US, answered_us)
  return kind
end

local function kind_save(kind)
  AT_END[kind] = kind_write
end
