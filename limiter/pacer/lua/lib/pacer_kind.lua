-- A kind of call (a tool, a service tier, a key of its own) that is refused backs off apart from the rest of the quota.
-- Keys: pacer-kind:<model>\t<kind>  MessagePack {gap_us (between its calls), next_us, raised_us, refusals (since its
--                                   last answer), since_us, alone_us (how long others got through meanwhile), reason,
--                                   detail, status}
--       pacer-kinds:<model>         sorted set of those kinds, by their last refusal
-- Uses: pacer_meter

local KIND_KEPT_US, KIND_LONGEST_GAP_US = 600e6, 60e6

local function kind_key(state, name)
  return state.prefix .. 'pacer-kind:' .. state.model .. '\t' .. name
end

local function kind_index(state)
  return state.prefix .. 'pacer-kinds:' .. state.model
end

local function kind_read(state, name)
  local packed = name and redis.call('GET', kind_key(state, name))
  return packed and cmsgpack.unpack(packed)
end

local function kind_save(state, name, kind)
  redis.call('SET', kind_key(state, name), cmsgpack.pack(kind), 'PX', KIND_KEPT_US / 1000)
end

local function kind_refused(state, slot, refusal)
  local own_us = math.max(meter_duration_ns(state, 'tpm', slot.expected.tpm) / 1000, 1000)
  local kind = kind_read(state, slot.kind) or {gap_us = own_us, next_us = 0, raised_us = 0, refusals = 0, alone_us = 0}
  -- Calls that were already on their way say nothing new.
  if slot.start_us >= kind.raised_us then
    kind.gap_us = math.min(kind.gap_us * (kind.refusals < 3 and 1.3 or 2), KIND_LONGEST_GAP_US)
    kind.raised_us, kind.refusals = NOW_US, kind.refusals + 1
  end
  if kind.since_us and (state.answered_us or 0) > kind.since_us then
    local longest_us = 2 * (KIND_LONGEST_GAP_US + (state.means.latency_us or 0))
    kind.alone_us, kind.since_us = kind.alone_us + math.min(NOW_US - kind.since_us, longest_us), nil
  end
  kind.since_us = kind.since_us or NOW_US
  kind.next_us = math.max(kind.next_us, NOW_US + math.min(refusal.delay_us or 0, KIND_LONGEST_GAP_US))
  kind.reason, kind.detail, kind.status = refusal.reason, refusal.detail, refusal.status
  kind_save(state, slot.kind, kind)
  redis.call('ZREMRANGEBYSCORE', kind_index(state), '-inf', NOW_US - KIND_KEPT_US)
  redis.call('ZADD', kind_index(state), NOW_US, slot.kind)
end

local function kind_answered(state, slot)
  local kind = kind_read(state, slot.kind)
  if not kind then return end
  -- A long gap gives few calls to learn from, so it must close in few steps.
  kind.gap_us = kind.gap_us * (kind.gap_us > 250e3 and 0.5 or 0.98)
  kind.next_us = math.min(kind.next_us, NOW_US + math.max(kind.gap_us, 1e6))
  kind.refusals, kind.alone_us, kind.since_us = 0, 0, nil
  if kind.gap_us > math.max(meter_duration_ns(state, 'tpm', slot.expected.tpm) / 1000, 1000) then
    kind_save(state, slot.kind, kind)
  else
    redis.call('DEL', kind_key(state, slot.kind))
  end
end
