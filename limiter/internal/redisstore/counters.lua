-- The second part of the script that values.lua begins. It reads the quotas, and charges a counter.

local CHECK, PEEK, SETTLE, VOID, RESET, START_BLOCKS, SAVE_RECEIPT, ADJUST = 1, 2, 3, 4, 5, 6, 7, 8
local SLIDING, LOG, TOKEN, LEAKY = 2, 3, 4, 5 -- 1 is a fixed window
local VERSION, BRIEF, EXPIRY_GRACE, MAX_VALUE, EXACT_ENTRIES = 1, 2, 10000, 2 ^ 47, 1024

-- A stored counter is a version, the fields Generation, At, Used and Carry of store.Counter, and
-- blockOrWindow. A sliding log's entries follow, each a time and an amount. During a block,
-- blockOrWindow is when the block ends. Otherwise it is the schedule that the counter was last charged under: the
-- window's length plus any cycle day. That is always smaller than the present time, so it is never taken for a block.
local COUNTER, COUNTER_SIZE, ENTRY, ENTRY_SIZE = '<BI3I6I6I6I6', 28, '<I6I6', 12
local PLAIN, ABSENT = '<BI3I6I6I6I6I6', string.rep('\0', PLAIN_SIZE)
-- A stored receipt is a version, its expiry and whether it is settled. Its charges follow, each with
-- the fields Tag, Amount, At and Generation of store.Charge.
local RECEIPT, RECEIPT_SIZE, CHARGE, CHARGE_SIZE = '<BI6B', 8, '<I6I6I6I3', 21
-- A brief receipt has charges that are small and were all made at one moment. It goes on with that moment, then
-- each charge's tag and amount, and then each one's generation.
local BRIEF_RECEIPT, BRIEF_SIZE, BRIEF_CHARGE, BRIEF_CHARGE_SIZE, GENERATION_SIZE = '<BI6BI6', 14, '<I6I3', 9, 3

-- An operation in the batch is its kind, its receipt's key, how long to keep that, the number of its
-- gates and the charges that it brings. Each gate is its tag, amount, quota and key. totals.go explains the rest.
local OPERATION, GATE = '<BI3I6I2I3c0', '<I6I6I3I3'
local TOTAL, TOTAL_SIZE, LINK, RECEIPT_DRAFT = '<I3I6', 13, '<I3I4I4', '<I3I4I6Bc0'

local quotas, anyWaits = {}, false
for i = 1, quotaCount do
  local algorithm, shadow, limit, window, capacity, block, wait, calendar, before, start, finish, after, spare, cycleDay
  algorithm, shadow, limit, window, capacity, block, wait, calendar, position = read('<BBI6I6I6I6I6B', batch, position)
  if calendar == 1 then -- The sender gives three days or months around its own clock.
    before, start, finish, after, spare, cycleDay, position = read('<I6I6I6I6I6B', batch, position)
    if now < before or now >= after then return redis.error_reply('CLOCKS the clocks of Weir and Redis are a day apart') end
    if now < start then start, finish = before, start elseif now >= finish then start, finish = finish, after end
  end
  quotas[i] = {algorithm = algorithm, shadow = shadow == 1, limit = limit, window = window, capacity = capacity,
    block = block, start = start, keepUntil = finish and finish + spare, schedule = window + (cycleDay or 0)}
  if wait > 0 then quotas[i].wait, anyWaits = wait, true end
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

local turns = anyWaits and timetables(mulDiv)

local function minus(q, whole, fraction, lessWhole, lessFraction)
  whole, fraction = whole - lessWhole, fraction - lessFraction
  if fraction < 0 then whole, fraction = whole - 1, fraction + q.window end
  if whole < 0 then return 0, 0 end
  return whole, fraction
end

local function timeToDrain(q, used, carry)
  if q.limit == 0 then return 0 end
  local whole, rest = mulDiv(used, q.window, q.limit)
  return whole + floor((rest + carry + q.limit - 1) / q.limit)
end

-- A view is a counter as it stands now under one quota. It is a list with the indexes below, which is
-- much cheaper to make than a table with named fields. ROOM is what may still be admitted, and is -1
-- during a block.
local QUOTA, ROOM, USED, CHANGED, GENERATION, AT, CARRY, BLOCK_OR_WINDOW, ENTRIES, KEY = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local views = {}

-- A separate counter that does not exist yet may start as a copy of the usual one, as
-- store.SeparateCounter says.
for first = 1, #inheritances, 18 do
  local key, usualKey, inheritUntil, window = read('<I3I3I6I6', inheritances, first)
  local usual = not storedValue(key) and storedValue(usualKey)
  if usual and #usual >= COUNTER_SIZE then
    local version, _, at, _, _, blockOrWindow = read(COUNTER, usual)
    if version == VERSION and (at <= inheritUntil or blockOrWindow == window) then
      local lifetime = hasOwnKey[usualKey] and call('PTTL', keys[usualKey])
        or read(DROP_AT, call('HMGET', counters.name, keys[usualKey])[1]:sub(-DROP_AT_SIZE)) - clock
      stored[key], values[key], lifetimes[key] = usual, usual, max(1, lifetime)
    end
  end
end

-- Go needs only the start of a long log to replay the batch, so the reply holds a summary of it. This
-- has what the summary is made from, by key. It has false for a log that must be returned whole,
-- because the batch refunds to it or reads it under two quotas.
local summaries = {}
local SUMMARY_FROM_SIZE = COUNTER_SIZE + 16 * ENTRY_SIZE

-- Returns the entries of a stored log that are still in the window, and what they add up to.
-- Every copy of a long string is costly in Lua, so the entries of a log are not cut out of its value
-- until it is written. They are the bytes of `text` from `first` to `last`, followed by `tail`.
local function openLog(key, value, used, oldest)
  local first = COUNTER_SIZE + 1
  while first < #value do
    local admitted, amount = read(ENTRY, value, first)
    if admitted > oldest then break end
    used, first = used - amount, first + ENTRY_SIZE
  end
  if summaries[key] == nil and #value > SUMMARY_FROM_SIZE and used >= 0 and not values[key] then
    summaries[key] = {first = first, used = used, shortfall = 0}
  end
  return {text = value, first = first, last = max(#value, COUNTER_SIZE), tail = ''}, used
end

-- Returns a short log that gives the same answers in this batch as the stored one. A refused check
-- waits until its shortfall has left the window, so the oldest entries are kept until they cover the
-- largest shortfall. The rest become one entry, at the time of the last.
local function summarise(value, summary)
  local version, itsGeneration, at, _, carry, blockOrWindow = read(COUNTER, value)
  local head = pack(COUNTER, version, itsGeneration, at, summary.used, carry, blockOrWindow)
  local lastEntry = #value - ENTRY_SIZE + 1
  if summary.first > lastEntry then return head end
  local after, covered = summary.first, 0
  while covered < summary.shortfall and after < lastEntry do
    local _, amount = read(ENTRY, value, after)
    after, covered = after + ENTRY_SIZE, covered + amount
  end
  return head .. value:sub(summary.first, after - 1) .. pack(ENTRY, (read(ENTRY, value, lastEntry)), summary.used - covered)
end

local function newView(key, q)
  local value, algorithm, window = values[key] or storedValue(key), q.algorithm, q.window
  local version, itsGeneration, storedAt, used, carry, blockOrWindow
  local entries = false
  if value and #value >= COUNTER_SIZE and (#value - COUNTER_SIZE) % ENTRY_SIZE == 0 then
    version, itsGeneration, storedAt, used, carry, blockOrWindow = read(COUNTER, value)
  end
  if version ~= VERSION then itsGeneration, storedAt, used, carry, blockOrWindow = 0, 0, 0, 0, 0 end

  local at = storedAt > now and storedAt or now
  local load, fraction = 0, 0
  if algorithm <= SLIDING then
    if storedAt < (q.start or at - at % window) then
      used, carry = 0, algorithm == SLIDING and storedAt >= at - at % window - window and used or 0
    end
    if carry > 0 then load, fraction = mulDiv(carry, window - at % window, window) end
  elseif algorithm == LOG then
    entries, used = openLog(key, version == VERSION and value or '', used, at - window)
  elseif q.wait then -- ENTRIES is the timetable. ROOM says only what could ever fit, and findTurn decides the rest.
    entries = turns.open(q, version == VERSION and value or '', COUNTER_SIZE + 1, storedAt, used, at)
    used, carry, load = entries.total, 0, -entries.total
  else
    used, carry = minus(q, used, min(carry, window - 1), mulDiv(at - storedAt, q.limit, window))
    fraction = carry
  end
  local room = q.capacity - used - load - (fraction > 0 and 1 or 0)
  if blockOrWindow > now and q.block > 0 then room = -1 end
  return {q, room, used, false, itsGeneration, at, carry, blockOrWindow, entries, key}
end

-- Returns when a window's counter that is charged at a moment stops mattering.
local function windowIdleAt(q, at)
  return q.keepUntil or at - at % q.window + (q.algorithm == SLIDING and 2 or 1) * q.window
end

-- Returns the value to store for a view, and its lifetime.
local function encode(v)
  local q, at, used, carry, blockOrWindow = v[QUOTA], v[AT], v[USED], v[CARRY], v[BLOCK_OR_WINDOW]
  local blocked = blockOrWindow > now
  if used + carry == 0 and not blocked then return '', 0 end
  local value = pack(COUNTER, VERSION, v[GENERATION], at, used, carry, blocked and blockOrWindow or q.schedule)
  local idleAt = at + q.window
  if q.algorithm <= SLIDING then
    idleAt = windowIdleAt(q, at)
  elseif q.algorithm == LOG then
    local log = v[ENTRIES]
    value = value .. log.text:sub(log.first, log.last) .. log.tail
  elseif q.wait then
    local timetable
    timetable, idleAt = turns.encode(v[ENTRIES])
    value = value .. timetable
  else
    idleAt = at + timeToDrain(q, used, carry)
  end
  return value, max(idleAt, blockOrWindow, at) - at + EXPIRY_GRACE
end

local function append(v, amount)
  local at, log = v[AT], v[ENTRIES]
  local size = log.last - log.first + 1 + #log.tail
  if size > 0 then
    if log.tail == '' then -- The last entry may change, so it moves to the tail.
      log.tail, log.last = log.text:sub(log.last - ENTRY_SIZE + 1, log.last), log.last - ENTRY_SIZE
    end
    local lastAt, lastAmount = read(ENTRY, log.tail, #log.tail - ENTRY_SIZE + 1)
    local slice = math.ceil(v[QUOTA].window / EXACT_ENTRIES)
    if lastAt == at or (size >= EXACT_ENTRIES * ENTRY_SIZE and floor(lastAt / slice) == floor(at / slice)) then
      log.tail, amount = log.tail:sub(1, -ENTRY_SIZE - 1), amount + lastAmount
    end
  end
  log.tail = log.tail .. pack(ENTRY, at, amount)
end

-- This holds the next generation of each counter that has a GenerationOffset, which store.Counter explains.
local nextGenerations = {}

local function add(v, amount)
  local used = v[USED]
  if used == 0 and v[CARRY] == 0 then v[GENERATION] = nextGenerations[v[KEY]] or generation end
  v[USED], v[ROOM], v[CHANGED] = used + amount, v[ROOM] - amount, true
  if v[QUOTA].algorithm == LOG and amount > 0 then append(v, amount) end
end
