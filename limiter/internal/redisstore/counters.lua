-- Applies one batch of operations to counters. It mirrors store.Ledger, but only as far as state
-- changes: it returns what the keys held before, and Go replays the batch for the figures.
--
-- KEYS[1] is the sender's lane, and the rest are counters and receipts. ARGV holds the batch and its
-- totals, packed as batch.go says. Times are in milliseconds. Redis has one thread for all replicas, so
-- the way of an admitted check is kept short.

local CHECK, SETTLE, VOID, RESET, STRIKE, RECORD, ADJUST = 1, 3, 4, 5, 6, 7, 8
local SLIDING, LOG, TOKEN, LEAKY = 2, 3, 4, 5 -- 1 is a fixed window
local VERSION, GRACE, CEILING, EXACT_ENTRIES = 1, 10000, 2 ^ 47, 1024

-- A counter is its version, generation, at, used, carry and mark; a log's entries follow. The mark is
-- when a block ends or, with no block, the length of the window that the key's TTL was set for.
local COUNTER, COUNTER_SIZE, ENTRY, ENTRY_SIZE = '<BI3I6I6I6I6', 28, '<I6I6', 12
local COUNTER_HEAD, ABSENT = '<BI3I6I6', string.rep('\0', COUNTER_SIZE)
-- A receipt is its version, expiry and whether it is settled; tag, amount, at and generation follow
-- for each charge.
local RECEIPT, RECEIPT_SIZE, CHARGE, CHARGE_SIZE = '<BI6B', 8, '<I6I6I6I3', 21

local call, pack, read, concat = redis.call, struct.pack, struct.unpack, table.concat
local floor, min, max = math.floor, math.min, math.max
local keys, batch, totals = KEYS, ARGV[1], ARGV[2]
local sequence, now, generation, quotaCount, opCount, position = read('<I6I6I3I3I3', batch)

local stored = call('MGET', unpack(keys, 1, min(#keys, 4000)))
for first = 4001, #keys, 4000 do
  for i, value in ipairs(call('MGET', unpack(keys, first, min(#keys, first + 3999)))) do
    stored[first + i - 1] = value
  end
end

-- A lane sends one batch at a time and holds the last reply, so a batch sent again is not run again.
if stored[1] then
  local last = read('<I6', stored[1])
  if last == sequence then return stored[1] end
  if last > sequence then return redis.error_reply('ERR the sender has given this batch up') end
end

if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

local quotas = {}
for i = 1, quotaCount do
  local algorithm, shadow, limit, window, capacity, block, calendar, before, start, finish, after
  algorithm, shadow, limit, window, capacity, block, calendar, position = read('<BBI6I6I6I6B', batch, position)
  if calendar == 1 then -- The sender gives three days or months around its own clock.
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
  if product / c > 2 ^ 48 then return 2 ^ 47, 0 end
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

-- A view is a counter as it stands now under one quota. It is a list, which is much cheaper to make
-- than a table with named fields. ROOM is what may still be admitted, and is -1 during a block.
-- SAME_TTL says that the key exists and already expires when it should.
local QUOTA, ROOM, USED, CHANGED, GENERATION, AT, CARRY, MARK, ENTRIES, SAME_TTL = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local views = {}
-- What is to be written, and for how long, where it is not in a view.
local values, lifetimes = {}, {}

local function view(key, q)
  local value, algorithm, window = values[key] or stored[key], q.algorithm, q.window
  local version, born, was, used, carry, mark
  local entries, sameTTL = '', false
  if value and #value >= COUNTER_SIZE and (#value - COUNTER_SIZE) % ENTRY_SIZE == 0 then
    version, born, was, used, carry, mark = read(COUNTER, value)
  end
  if version ~= VERSION then born, was, used, carry, mark = 0, 0, 0, 0, 0 end

  local at = was > now and was or now
  local load, part = 0, 0
  if algorithm <= SLIDING then
    if was < (q.start or at - at % window) then
      used, carry = 0, algorithm == SLIDING and was >= at - at % window - window and used or 0
    else
      sameTTL = mark == window and not values[key]
    end
    if carry > 0 then load, part = mulDiv(carry, window - at % window, window) end
  elseif algorithm == LOG and version == VERSION then
    local first = COUNTER_SIZE + 1
    while first < #value do
      local admitted, amount = read(ENTRY, value, first)
      if admitted + window > at then break end
      used, first = used - amount, first + ENTRY_SIZE
    end
    entries = value:sub(first)
  elseif algorithm >= TOKEN then
    used, carry = minus(q, used, min(carry, window - 1), mulDiv(at - was, q.limit, window))
    part = carry
  end
  local room = q.capacity - used - load - (part > 0 and 1 or 0)
  if mark > now and q.block > 0 then room = -1 end
  return {q, room, used, false, born, at, carry, mark, entries, sameTTL}
end

-- Returns what a changed view is stored as, and for how long: 0 for not at all, nil for as before.
local function stow(v)
  local q, at, used, carry, mark = v[QUOTA], v[AT], v[USED], v[CARRY], v[MARK]
  local blocked = mark > now
  if used + carry == 0 and not blocked then return '', 0 end
  local value = pack(COUNTER, VERSION, v[GENERATION], at, used, carry, blocked and mark or q.window)
  if v[SAME_TTL] and not blocked then return value, nil end
  local idle = at + q.window
  if q.algorithm <= SLIDING then
    idle = q.finish or idle - at % q.window + (q.algorithm == SLIDING and q.window or 0)
  elseif q.algorithm == LOG then
    value = value .. v[ENTRIES]
  else
    idle = at + timeToDrain(q, used, carry)
  end
  return value, max(idle, mark, at) - at + GRACE
end

local function append(v, amount)
  local at, entries = v[AT], v[ENTRIES]
  if #entries > 0 then
    local lastAt, lastAmount = read(ENTRY, entries, #entries - ENTRY_SIZE + 1)
    local slice = math.ceil(v[QUOTA].window / EXACT_ENTRIES)
    if lastAt == at or (#entries >= EXACT_ENTRIES * ENTRY_SIZE and floor(lastAt / slice) == floor(at / slice)) then
      entries, amount = entries:sub(1, -ENTRY_SIZE - 1), amount + lastAmount
    end
  end
  v[ENTRIES] = entries .. pack(ENTRY, at, amount)
end

local function add(v, amount)
  local used = v[USED]
  if used == 0 and v[CARRY] == 0 then v[GENERATION] = generation end
  v[USED], v[ROOM], v[CHANGED] = used + amount, v[ROOM] - amount, true
  if v[QUOTA].algorithm == LOG and amount > 0 then append(v, amount) end
end

-- Writes what has changed, and returns the reply: the sequence number, the time, the refused checks,
-- the keys whose values are not the size of a counter, and then what each key held.
local function commit(refusals)
  local odd = {}
  for key = 2, #keys do
    local value = stored[key]
    if not value then
      stored[key] = ABSENT
    elseif #value ~= COUNTER_SIZE then
      odd[#odd + 1] = pack('<I3I4', key, #value)
    end
  end
  stored[1] = pack('<I6I6I3I3', sequence, now, #refusals, #odd) .. concat(refusals) .. concat(odd)
  local reply = concat(stored)

  -- The lane is written first: a Redis that is read-only or out of memory refuses a script's first
  -- write and no later one, so the batch happens whole or not at all.
  call('SET', keys[1], reply, 'PX', '60000')

  for key, v in next, views do
    if v[CHANGED] then values[key], lifetimes[key] = stow(v) end
  end
  local inText = {} -- Counters under one quota share a lifetime, and turning a number into text is slow.
  for key, value in next, values do
    local lifetime = lifetimes[key]
    if not lifetime then
      call('SETRANGE', keys[key], '0', value) -- In place, at half the cost of a SET.
    elseif lifetime == 0 then
      call('DEL', keys[key])
    else
      inText[lifetime] = inText[lifetime] or string.format('%d', lifetime)
      call('SET', keys[key], value, 'PX', inText[lifetime])
    end
  end
  return reply
end

-- A batch of nothing but checks without ids comes with the total that it asks of each key. If every key
-- has room for its total, every check is admitted whatever the order, so none needs judging.
local function admitAll()
  local cursor = 1
  for key = 2, #keys do
    local value, quota, total = stored[key], nil, nil
    quota, total, cursor = read('<I3I6', totals, cursor)
    local q, version, born, was, used, carry, mark = quotas[quota], nil, nil, nil, nil, nil, nil
    if value and #value == COUNTER_SIZE then version, born, was, used, carry, mark = read(COUNTER, value) end
    -- A window that is in use, and has room even if the whole of the previous one counted, needs no view.
    if version == VERSION and mark == q.window and q.algorithm <= SLIDING and used > 0 and was <= now
      and was >= (q.start or now - now % mark) and used + carry + total <= q.capacity then
      values[key] = pack(COUNTER_HEAD, VERSION, born, now, used + total)
    else
      local v = view(key, q)
      if v[ROOM] < total then return false end
      add(v, total)
      views[key] = v
    end
  end
  return true
end

if #totals > 0 then
  if admitAll() then return commit({}) end
  views, values = {}, {}
end

-- Makes a key's view anew: for another quota, or after a change that ROOM does not follow.
local function review(key, q)
  local old = views[key]
  if old[CHANGED] then
    old[SAME_TTL] = false
    values[key], lifetimes[key] = stow(old)
  end
  views[key] = view(key, q)
  return views[key]
end

local function refund(v, charged, chargedAt, amount)
  local q, at, entries = v[QUOTA], v[AT], v[ENTRIES]
  v[CHANGED] = true
  if q.algorithm <= SLIDING then
    local start = q.start or at - at % q.window
    if chargedAt >= start then
      v[USED] = max(0, v[USED] - amount)
    elseif chargedAt >= start - q.window then
      v[CARRY] = max(0, v[CARRY] - amount)
    end
  elseif q.algorithm == TOKEN then
    local whole, part = minus(q, charged, 0, mulDiv(max(0, at - chargedAt), q.limit, q.window))
    if whole >= amount then whole, part = amount, 0 end
    v[USED], v[CARRY] = minus(q, v[USED], v[CARRY], whole, part)
  elseif q.algorithm == LOG and chargedAt + q.window > at then
    local first = #entries + 1
    while first > 1 and read(ENTRY, entries, first - ENTRY_SIZE) >= chargedAt do first = first - ENTRY_SIZE end
    if first > #entries then return end
    local admitted, held = read(ENTRY, entries, first)
    local rest = held > amount and pack(ENTRY, admitted, held - amount) or ''
    v[USED], v[ENTRIES] = v[USED] - min(amount, held), entries:sub(1, first - 1) .. rest .. entries:sub(first + ENTRY_SIZE)
  end
end

-- Returns when a receipt expires, whether it is settled, and its charges; or nothing.
local function receiptOf(key)
  local value = values[key] or stored[key]
  if not value or #value < RECEIPT_SIZE or (#value - RECEIPT_SIZE) % CHARGE_SIZE ~= 0 then return nil end
  local version, expires, settled = read(RECEIPT, value)
  if version ~= VERSION or expires <= now then return nil end
  return expires, settled == 1, value:sub(RECEIPT_SIZE + 1)
end

local function keepReceipt(key, expires, settled, charges)
  values[key], lifetimes[key] = pack(RECEIPT, VERSION, expires, settled) .. charges, expires - now
end

-- The gates of the operation at hand. A gate is open if it has room for its amount, or for 1 if that is 0.
local gateKey, gateAmount, gateTag, gateOpen = {}, {}, {}, {}

local function startBlocks(gateCount)
  for i = 1, gateCount do
    local v = views[gateKey[i]]
    local q = v[QUOTA]
    if not gateOpen[i] and q.block > 0 and v[MARK] <= now and max(gateAmount[i], 1) <= q.capacity then
      v[MARK], v[ROOM], v[CHANGED] = now + q.block, -1, true
    end
  end
end

local function chargeWithReceipt(gateCount)
  local charges = ''
  for i = 1, gateCount do
    local v, amount, at, born = views[gateKey[i]], gateAmount[i], 0, 0
    if gateOpen[i] and amount > 0 then
      at = v[AT] + (v[QUOTA].algorithm == LEAKY and timeToDrain(v[QUOTA], v[USED], v[CARRY]) or 0)
      add(v, amount)
      born = v[GENERATION]
    end
    if gateOpen[i] then charges = charges .. pack(CHARGE, gateTag[i], amount, at, born) end
  end
  return charges
end

local function adjust(gateCount, charges)
  local gateOfTag = {}
  for i = 1, gateCount do gateOfTag[gateTag[i]] = i end
  for first = 1, #charges, CHARGE_SIZE do
    local tag, charged, chargedAt, born = read(CHARGE, charges, first)
    local key, amount = gateKey[gateOfTag[tag]], gateAmount[gateOfTag[tag]]
    local v = views[key]
    if v and amount > charged then
      add(v, min(amount - charged, CEILING - 1 - v[USED]))
    elseif v and amount < charged and v[GENERATION] == born and v[USED] + v[CARRY] > 0 then
      refund(v, charged, chargedAt, charged - amount)
      review(key, v[QUOTA])
    end
  end
end

local refusals = {}
for op = 1, opCount do
  local kind, id, keep, gateCount, given
  kind, id, keep, gateCount, given, position = read('<BI3I6I2I3c0', batch, position)
  local admitted, allOpen = true, true
  for i = 1, gateCount do
    local key, quota, amount
    key, quota, amount, gateTag[i], position = read('<I3I3I6I6', batch, position)
    local v, q = views[key], quotas[quota]
    if not v then
      v = view(key, q)
      views[key] = v
    elseif v[QUOTA] ~= q then
      v = review(key, q)
    end
    local open = v[ROOM] >= amount and v[ROOM] > 0
    if not open then admitted, allOpen = admitted and q.shadow, false end
    gateKey[i], gateAmount[i], gateOpen[i] = key, amount, open
  end
  if kind ~= CHECK then generation = (generation + 1) % 2 ^ 24 end -- It may leave a counter idle.
  local expires, settled, charges
  if id > 0 then expires, settled, charges = receiptOf(id) end

  if kind == CHECK and not expires then
    if not allOpen then startBlocks(gateCount) end
    if not admitted then
      refusals[#refusals + 1] = pack('<I3', op)
    elseif id > 0 then
      keepReceipt(id, now + keep, 0, chargeWithReceipt(gateCount))
    else
      for i = 1, gateCount do
        if gateOpen[i] and gateAmount[i] > 0 then add(views[gateKey[i]], gateAmount[i]) end
      end
    end
  elseif (kind == SETTLE or kind == VOID) and expires then
    if not settled then adjust(gateCount, charges) end
    keepReceipt(id, kind == VOID and now or expires, 1, '')
  elseif kind == STRIKE then
    startBlocks(gateCount)
  elseif kind == ADJUST then
    adjust(gateCount, given)
  elseif kind == RECORD and not expires then
    keepReceipt(id, now + keep, 0, given)
  elseif kind == RESET then
    for i = 1, gateCount do views[gateKey[i]], values[gateKey[i]], lifetimes[gateKey[i]] = nil, '', 0 end
  end
end
return commit(refusals)
