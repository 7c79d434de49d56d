-- Applies one batch of operations to leases, deciding as store.JudgeLease does. Each gate is a sorted
-- set of lease ids, scored by when they expire. Running an operation twice does no harm.
--
-- ARGV[1] is the batch, packed as leases.go says. The reply is the time, and then three numbers for
-- each gate, as it was before its operation: whether it held the lease, how many leases it held, and
-- when the first of those expires. Times are in milliseconds.

local ACQUIRE, RENEW, RELEASE = 9, 10, 11
local EXPIRY_GRACE = 10000

local call, read, batch = redis.call, struct.unpack, ARGV[1]
local now, position = read('<I6', batch)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

-- When a holder of many leases dies, they all expire together. Removing them at once would stall
-- Redis, so one script removes only this many, and leaves the rest out of its counts.
local removalsLeft = 2000

-- Returns how many leases of a set have not expired, and when the first of those will.
local function countHeld(key)
  local size = redis.pcall('ZCARD', key)
  if type(size) == 'table' then -- The key holds something else, such as the counter of a rule that has changed.
    if not size.err:find('WRONGTYPE') then error(size) end
    size = call('DEL', key) - 1
  end
  if size == 0 then return 0, 0 end
  local expired = call('ZCOUNT', key, 0, now)
  local firstExpiry = tonumber(call('ZRANGE', key, expired, expired, 'WITHSCORES')[2]) or 0
  local removals = math.min(expired, removalsLeft)
  if removals > 0 then removalsLeft = removalsLeft - call('ZREMRANGEBYRANK', key, 0, removals - 1) end
  return size - expired, firstExpiry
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
    local count, firstExpiry = countHeld(key)
    local held = (tonumber(call('ZSCORE', key, id)) or 0) > now
    local open = held or (kind == ACQUIRE and count < capacity)
    admitted = admitted and (open or shadow == 1)
    gates[i] = {key = key, ttl = ttl, open = open}
    reply[#reply + 1] = held and 1 or 0
    reply[#reply + 1] = count
    reply[#reply + 1] = firstExpiry
  end
  for _, gate in ipairs(gates) do
    if kind == RELEASE or (kind == RENEW and not admitted) then
      call('ZREM', gate.key, id)
    elseif admitted and gate.open then
      call('ZADD', gate.key, now + gate.ttl, id)
      call('PEXPIRE', gate.key, math.max(gate.ttl + EXPIRY_GRACE, call('PTTL', gate.key)))
    end
  end
end
return reply
