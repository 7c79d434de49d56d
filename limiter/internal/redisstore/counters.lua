-- Applies one batch of operations to counters. It mirrors store.Ledger, but only as far as state
-- changes: it returns what the keys held before, and Go replays the batch for the figures.
--
-- KEYS[1] is the sender's lane, and the rest are counters and receipts. ARGV[1] is the batch, packed
-- as batch.go says. Times are in milliseconds.

local CHECK, SETTLE, VOID, RESET, STRIKE, RECORD, ADJUST = 1, 3, 4, 5, 6, 7, 8
local FIXED, SLIDING, LOG, TOKEN, LEAKY = 1, 2, 3, 4, 5
local VERSION, GRACE, LANE_TTL, CEILING, EXACT_ENTRIES = 1, 10000, '60000', 2 ^ 47, 1024
local COUNTER, COUNTER_SIZE = '<BI3I6I6I6I6', 28 -- version, generation, at, used, carry, blocked until
local ENTRY, ENTRY_SIZE = '<I6I6', 12 -- at, amount; these follow a log's counter
local RECEIPT, RECEIPT_SIZE = '<BI6B', 8 -- version, expires, settled
local CHARGE, CHARGE_SIZE = '<I6I6I6I3', 21 -- tag, amount, at, generation; these follow a receipt

local call, pack, read, floor, min, max = redis.call, struct.pack, struct.unpack, math.floor, math.min, math.max
local batch = ARGV[1]
local sequence, now, generation, quotaCount, opCount, position = read('<I6I6I3I3I3', batch)

local stored = call('MGET', unpack(KEYS, 1, min(#KEYS, 4000)))
for first = 4001, #KEYS, 4000 do
  for i, value in ipairs(call('MGET', unpack(KEYS, first, min(#KEYS, first + 3999)))) do
    stored[first + i - 1] = value
  end
end

-- A lane sends one batch at a time and holds the last reply, so a batch sent again is not run again.
if stored[1] then
  local last = read('<I6', stored[1])
  if last == sequence then return cmsgpack.unpack(stored[1]:sub(7)) end
  if last > sequence then return redis.error_reply('ERR the sender has given this batch up') end
end

if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

local quotas = {}
for i = 1, quotaCount do
  local algorithm, shadow, limit, window, capacity, block, before, start, finish, after
  algorithm, shadow, limit, window, capacity, block, position = read('<BBI6I6I6I6', batch, position)
  if window == 0 then -- Days or months: the sender gives three windows around its own clock.
    before, start, finish, after, position = read('<I6I6I6I6', batch, position)
    if now < before or now >= after then return redis.error_reply('ERR the clocks of Weir and Redis are a day apart') end
    if now < start then start, finish = before, start elseif now >= finish then start, finish = finish, after end
  end
  quotas[i] = {algorithm = algorithm, shadow = shadow == 1, limit = limit, window = window, capacity = capacity,
    block = block, start = start, finish = finish}
end

-- Divides a * b by c exactly, although Lua's numbers are exact only up to 2^53.
local function mulDiv(a, b, c)
  local product = a * b
  if product < 2 ^ 52 then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  if product / c > 2 * CEILING then return CEILING, 0 end
  local quotient, remainder, stepRemainder = 0, 0, a % c
  local stepQuotient = (a - stepRemainder) / c
  while b > 0 do
    if b % 2 == 1 then
      quotient, remainder = quotient + stepQuotient, remainder + stepRemainder
      if remainder >= c then quotient, remainder = quotient + 1, remainder - c end
    end
    b, stepQuotient, stepRemainder = floor(b / 2), stepQuotient * 2, stepRemainder * 2
    if stepRemainder >= c then stepQuotient, stepRemainder = stepQuotient + 1, stepRemainder - c end
  end
  return quotient, remainder
end

local function minus(q, whole, part, lessWhole, lessPart)
  whole, part = whole - lessWhole, part - lessPart
  if part < 0 then whole, part = whole - 1, part + q.window end
  if whole < 0 then return 0, 0 end
  return whole, part
end

local function timeToDrain(q, used, carry)
  if q.limit == 0 then return 0 end
  local whole, rest = mulDiv(used, q.window, q.limit)
  return whole + floor((rest + carry + q.limit - 1) / q.limit)
end

-- A counter is a list, which is much cheaper to make than a table with named fields. QUOTA is set
-- once it has changed.
local GENERATION, AT, USED, CARRY, BLOCKED_UNTIL, ENTRIES, QUOTA = 1, 2, 3, 4, 5, 6, 7
local counters, receipts = {}, {}

local function loadCounter(key)
  local value, counter = stored[key], nil
  if value and #value >= COUNTER_SIZE then
    local version, born, at, used, carry, blockedUntil = read(COUNTER, value)
    if version == VERSION and (#value - COUNTER_SIZE) % ENTRY_SIZE == 0 then
      counter = {born, at, used, carry, blockedUntil, #value > COUNTER_SIZE and value:sub(COUNTER_SIZE + 1) or '', false}
    end
  end
  counter = counter or {0, 0, 0, 0, 0, '', false}
  counters[key] = counter
  return counter
end

-- Returns a counter's at, used, carry and entries as they stand now.
local function advanced(counter, q)
  local was, used, carry, entries = counter[AT], counter[USED], counter[CARRY], counter[ENTRIES]
  if was >= now and q.algorithm <= SLIDING then return was, used, carry, entries end
  local at = was > now and was or now
  if q.algorithm <= SLIDING then
    local start = q.start or at - at % q.window
    if was < start then
      used, carry = 0, q.algorithm == SLIDING and was >= start - q.window and used or 0
    end
  elseif q.algorithm == LOG then
    local first = 1
    while first < #entries do
      local admitted, amount = read(ENTRY, entries, first)
      if admitted + q.window > at then break end
      used, first = used - amount, first + ENTRY_SIZE
    end
    if first > 1 then entries = entries:sub(first) end
  else
    used, carry = minus(q, used, min(carry, q.window - 1), mulDiv(at - was, q.limit, q.window))
  end
  return at, used, carry, entries
end

local function advance(counter, q)
  counter[AT], counter[USED], counter[CARRY], counter[ENTRIES] = advanced(counter, q)
  counter[QUOTA] = q
end

local function fits(counter, q, need)
  local at, load, part = advanced(counter, q)
  if part > 0 and q.algorithm == SLIDING then
    local whole
    whole, part = mulDiv(part, q.window - at % q.window, q.window)
    load = load + whole
  end
  if part > 0 then load = load + 1 end
  return load + need <= q.capacity
end

local function add(counter, q, amount)
  local at, used, entries = counter[AT], counter[USED], counter[ENTRIES]
  if used == 0 and counter[CARRY] == 0 then counter[GENERATION] = generation end
  if used + amount >= CEILING then amount = CEILING - 1 - used end
  counter[USED] = used + amount
  if q.algorithm ~= LOG or amount == 0 then return end
  if #entries > 0 then
    local lastAt, lastAmount = read(ENTRY, entries, #entries - ENTRY_SIZE + 1)
    local slice = math.ceil(q.window / EXACT_ENTRIES)
    if lastAt == at or (#entries >= EXACT_ENTRIES * ENTRY_SIZE and floor(lastAt / slice) == floor(at / slice)) then
      entries, amount = entries:sub(1, -ENTRY_SIZE - 1), amount + lastAmount
    end
  end
  counter[ENTRIES] = entries .. pack(ENTRY, at, amount)
end

local function refundEntry(counter, chargedAt, amount)
  local entries, found = counter[ENTRIES], nil
  for i = #entries - ENTRY_SIZE + 1, 1, -ENTRY_SIZE do
    if read(ENTRY, entries, i) < chargedAt then break end
    found = i
  end
  if not found then return end
  local at, held = read(ENTRY, entries, found)
  local rest = held > amount and pack(ENTRY, at, held - amount) or ''
  counter[USED] = counter[USED] - min(amount, held)
  counter[ENTRIES] = entries:sub(1, found - 1) .. rest .. entries:sub(found + ENTRY_SIZE)
end

local function refund(counter, q, charged, chargedAt, amount)
  local at = counter[AT]
  if q.algorithm <= SLIDING then
    local start = q.start or at - at % q.window
    if chargedAt >= start then
      counter[USED] = max(0, counter[USED] - amount)
    elseif chargedAt >= start - q.window then
      counter[CARRY] = max(0, counter[CARRY] - amount)
    end
  elseif q.algorithm == LOG and chargedAt + q.window > at then
    refundEntry(counter, chargedAt, amount)
  elseif q.algorithm == TOKEN then
    local whole, part = minus(q, charged, 0, mulDiv(max(0, at - chargedAt), q.limit, q.window))
    if whole >= amount then whole, part = amount, 0 end
    counter[USED], counter[CARRY] = minus(q, counter[USED], counter[CARRY], whole, part)
  end
end

-- Returns when a receipt expires, whether it is settled, and its charges; or nothing.
local function receiptOf(key)
  local value = receipts[key] or stored[key]
  if not value or #value < RECEIPT_SIZE or (#value - RECEIPT_SIZE) % CHARGE_SIZE ~= 0 then return nil end
  local version, expires, settled = read(RECEIPT, value)
  if version ~= VERSION or expires <= now then return nil end
  return expires, settled == 1, value:sub(RECEIPT_SIZE + 1)
end

-- The gates of the operation at hand.
local gateCount, gateCounter, gateQuota, gateAmount, gateTag, gateOpen = 0, {}, {}, {}, {}, {}

-- Judges the gates and starts blocks. Returns whether every enforced gate admits.
local function judge()
  local admitted = true
  for i = 1, gateCount do
    local counter, q, need = gateCounter[i], gateQuota[i], gateAmount[i]
    if need == 0 then need = 1 end
    local blocked = q.block > 0 and counter[BLOCKED_UNTIL] > now
    local open = not blocked and fits(counter, q, need)
    gateOpen[i] = open
    if not open then
      admitted = admitted and q.shadow
      if q.block > 0 and not blocked and need <= q.capacity then
        advance(counter, q)
        counter[BLOCKED_UNTIL] = now + q.block
      end
    end
  end
  return admitted
end

-- Charges the open gates. Returns the charges, if they are wanted for a receipt.
local function charge(wanted)
  local charges = ''
  for i = 1, gateCount do
    if gateOpen[i] then
      local counter, q, amount, at, born = gateCounter[i], gateQuota[i], gateAmount[i], 0, 0
      if amount > 0 then
        advance(counter, q)
        at = counter[AT]
        if wanted and q.algorithm == LEAKY then at = at + timeToDrain(q, counter[USED], counter[CARRY]) end
        add(counter, q, amount)
        born = counter[GENERATION]
      end
      if wanted then charges = charges .. pack(CHARGE, gateTag[i], amount, at, born) end
    end
  end
  return charges
end

local function adjust(charges)
  local gateOfTag = {}
  for i = 1, gateCount do gateOfTag[gateTag[i]] = i end
  for first = 1, #charges, CHARGE_SIZE do
    local tag, charged, chargedAt, born = read(CHARGE, charges, first)
    local i = gateOfTag[tag]
    local counter, q, amount = gateCounter[i], gateQuota[i], gateAmount[i]
    if i and amount > charged then
      advance(counter, q)
      add(counter, q, amount - charged)
    elseif i and amount < charged and counter[GENERATION] == born and counter[USED] + counter[CARRY] > 0 then
      advance(counter, q)
      refund(counter, q, charged, chargedAt, charged - amount)
    end
  end
end

local verdicts = {}
for op = 1, opCount do
  local kind, id, keep, given
  kind, id, keep, gateCount, given, position = read('<BI3I6I2I3c0', batch, position)
  for i = 1, gateCount do
    local key, quota
    key, quota, gateAmount[i], gateTag[i], position = read('<I3I3I6I6', batch, position)
    gateCounter[i], gateQuota[i] = counters[key] or loadCounter(key), quotas[quota]
  end
  generation = (generation + 1) % 2 ^ 24
  local expires, settled, charges
  if id > 0 then expires, settled, charges = receiptOf(id) end

  verdicts[op] = '1'
  if kind == CHECK and not expires then
    if judge() then
      charges = charge(id > 0)
      if id > 0 then receipts[id] = pack(RECEIPT, VERSION, now + keep, 0) .. charges end
    else
      verdicts[op] = '0'
    end
  elseif (kind == SETTLE or kind == VOID) and expires then
    if not settled then adjust(charges) end
    receipts[id] = pack(RECEIPT, VERSION, kind == VOID and 0 or expires, 1)
  elseif kind == STRIKE then
    judge()
  elseif kind == ADJUST then
    adjust(given)
  elseif kind == RECORD and not expires then
    receipts[id] = pack(RECEIPT, VERSION, now + keep, 0) .. given
  elseif kind == RESET then
    for i = 1, gateCount do
      local counter = gateCounter[i]
      for field = GENERATION, BLOCKED_UNTIL do counter[field] = 0 end
      counter[ENTRIES], counter[QUOTA] = '', gateQuota[i]
    end
  end
end

-- The lane is written first: a Redis that is read-only or out of memory refuses a script's first
-- write and no later one, so the batch happens whole or not at all.
stored[1] = pack('<I6', now) .. table.concat(verdicts)
call('SET', KEYS[1], pack('<I6', sequence) .. cmsgpack.pack(stored), 'PX', LANE_TTL)

-- Counters under one quota share a lifetime, and turning a number into text is slow.
local lifetimes = {}
local function write(key, value, lifetime)
  local text = lifetimes[lifetime]
  if not text then
    text = string.format('%d', lifetime)
    lifetimes[lifetime] = text
  end
  call('SET', KEYS[key], value, 'PX', text)
end

for key = 2, #KEYS do
  local counter = counters[key]
  local q = counter and counter[QUOTA]
  if q then
    local at, used, carry, blockedUntil = counter[AT], counter[USED], counter[CARRY], counter[BLOCKED_UNTIL]
    if used + carry == 0 and blockedUntil <= now then
      call('DEL', KEYS[key])
    else
      local idle = at + q.window
      if q.algorithm <= SLIDING then
        idle = q.finish or at - at % q.window + q.window * (q.algorithm == SLIDING and 2 or 1)
      elseif q.algorithm >= TOKEN then
        idle = at + timeToDrain(q, used, carry)
      end
      if blockedUntil > idle then idle = blockedUntil end
      local value = pack(COUNTER, VERSION, counter[GENERATION], at, used, carry, blockedUntil)
      if q.algorithm == LOG then value = value .. counter[ENTRIES] end
      write(key, value, (idle > at and idle - at or 0) + GRACE)
    end
  elseif receipts[key] then
    local _, expires = read(RECEIPT, receipts[key])
    if expires > now then write(key, receipts[key], expires - now) else call('DEL', KEYS[key]) end
  end
end
return stored
