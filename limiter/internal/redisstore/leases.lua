-- Applies one batch of operations to leases, as store.JudgeLease does. A gate is a sorted set of
-- lease ids, scored by when they expire. Running an operation twice does no harm.
--
-- ARGV[1] is the batch, packed as leases.go says. The reply is the time, and then for each gate what
-- it held before: whether the lease was in it, how many were, and the first expiry.

local ACQUIRE, RENEW, RELEASE = 9, 10, 11
local GRACE = 10000

local call, read, batch = redis.call, struct.unpack, ARGV[1]
local now, position = read('<I6', batch)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local reply = {now}
while position <= #batch do
  local kind, gateCount, id
  kind, gateCount, id, position = read('<BI2Bc0', batch, position)
  local gates, admitted = {}, true
  for i = 1, gateCount do
    local index, shadow, capacity, ttl
    index, shadow, capacity, ttl, position = read('<I3BI6I6', batch, position)
    local key = KEYS[index]
    call('ZREMRANGEBYSCORE', key, '-inf', now)
    local held, count = call('ZSCORE', key, id), call('ZCARD', key)
    local open = held or (kind == ACQUIRE and count < capacity)
    admitted = admitted and (open or shadow == 1)
    gates[i] = {key = key, ttl = ttl, open = open}
    reply[#reply + 1] = held and 1 or 0
    reply[#reply + 1] = count
    reply[#reply + 1] = tonumber(call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]) or 0
  end
  for _, gate in ipairs(gates) do
    if kind == RELEASE or (kind == RENEW and not admitted) then
      call('ZREM', gate.key, id)
    elseif admitted and gate.open then
      call('ZADD', gate.key, now + gate.ttl, id)
      call('PEXPIRE', gate.key, math.max(gate.ttl + GRACE, call('PTTL', gate.key)))
    end
  end
end
return reply
