-- Applies one batch of operations to counters. It follows store.Transaction, but only as far as state
-- changes. It returns what the keys held before, and Go replays the batch to get the remainders and waits.
--
-- KEYS[1] is the sender's key, and the rest are counters and receipts. ARGV holds the batch, its totals
-- and its inheritances, packed as sender.go says. Times are in milliseconds. Redis has one thread for all
-- replicas, so the script does as little as it can for a check that is admitted.
--
-- A metered batch has two more keys at the end, the list of books and the sender's book, and four more
-- arguments: that book's name, its page, the start of an entry for it, and the keys that the entry is about.
-- books.go has the entry's layout.

local CHECK, SETTLE, VOID, RESET, START_BLOCKS, SAVE_RECEIPT, ADJUST = 1, 3, 4, 5, 6, 7, 8
-- Kind 2 is a peek, which changes nothing and so has no branch below.
local SLIDING, LOG, TOKEN, LEAKY = 2, 3, 4, 5 -- 1 is a fixed window
local VERSION, EXPIRY_GRACE, MAX_VALUE, EXACT_ENTRIES = 1, 10000, 2 ^ 47, 1024

-- A stored counter is a version, the fields Generation, At, Used and Carry of store.Counter, and
-- blockOrWindow. A sliding log's entries follow, each a time and an amount. During a block,
-- blockOrWindow is when the block ends. Otherwise it is the schedule that the key's TTL was set for: the
-- window's length plus any cycle day. That is always smaller than the present time, so it is never taken for a block.
local COUNTER, COUNTER_SIZE, ENTRY, ENTRY_SIZE = '<BI3I6I6I6I6', 28, '<I6I6', 12
local ABSENT = string.rep('\0', COUNTER_SIZE)
-- At and Used are all that a charge changes in a window that is in use. The offset is for SETRANGE.
local AT_AND_USED, AT_OFFSET = '<I6I6', '4'
-- A stored receipt is a version, its expiry and whether it is settled. Its charges follow, each with
-- the fields Tag, Amount, At and Generation of store.Charge.
local RECEIPT, RECEIPT_SIZE, CHARGE, CHARGE_SIZE = '<BI6B', 8, '<I6I6I6I3', 21

-- An operation in the batch is its kind, its receipt's key, how long to keep that, the number of its
-- gates and the charges that it brings. Each gate is its key, quota, amount and tag.
local OPERATION, GATE = '<BI3I6I2I3c0', '<I3I3I6I6'

local call, pack, read, concat = redis.call, struct.pack, struct.unpack, table.concat
local floor, min, max = math.floor, math.min, math.max
local keys, batch, totals, inheritances = KEYS, ARGV[1], ARGV[2], ARGV[3]
local sequence, now, generation, quotaCount, opCount, idCount, position = read('<I6I6I3I3I3I3', batch)

local bookName, page, entryStart, accountKeys = ARGV[4], ARGV[5], ARGV[6], ARGV[7]
local book = bookName and table.remove(keys)
local books = bookName and table.remove(keys)

local stored = call('MGET', unpack(keys, 1, min(#keys, 4000)))
for first = 4001, #keys, 4000 do
  for i, value in ipairs(call('MGET', unpack(keys, first, min(#keys, first + 3999)))) do
    stored[first + i - 1] = value
  end
end

-- The sender's key holds the reply to its last batch, which starts with that batch's number. A batch
-- that is sent again gets the same reply, and one that arrives after a later batch does nothing.
if stored[1] then
  local last = read('<I6', stored[1])
  if last == sequence then return stored[1] end
  if last > sequence then return redis.error_reply('ERR the sender has given this batch up') end
end

if book and call('ZSCORE', book, 'closed') then return redis.error_reply('CLOSED the book has been taken over') end

local clock
if now == 0 or book then
  local time = call('TIME')
  clock = time[1] * 1000 + floor(time[2] / 1000)
  if now == 0 then now = clock end
end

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
-- during a block. SAME_TTL says that the key holds this window's count, and already expires when it should.
local QUOTA, ROOM, USED, CHANGED, GENERATION, AT, CARRY, BLOCK_OR_WINDOW, ENTRIES, SAME_TTL = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local views = {}
-- These hold what is to be written to each key, and its TTL. Changed views are added at the end.
local values, lifetimes = {}, {}
-- This holds At and Used for the keys where nothing else changes.
local patches = {}

-- A separate counter that does not exist yet may start as a copy of the usual one, as
-- store.SeparateCounter says.
for first = 1, #inheritances, 18 do
  local key, usualKey, inheritUntil, window = read('<I3I3I6I6', inheritances, first)
  local usual = stored[usualKey]
  if not stored[key] and usual and #usual >= COUNTER_SIZE then
    local version, _, at, _, _, blockOrWindow = read(COUNTER, usual)
    if version == VERSION and (at <= inheritUntil or blockOrWindow == window) then
      stored[key], values[key], lifetimes[key] = usual, usual, max(1, call('PTTL', keys[usualKey]))
    end
  end
end

-- Every copy of a long string is costly in Lua, so the entries of a log are not cut out of its value
-- until it is written. They are the bytes of `text` from `first` to `last`, followed by `tail`.
local function entriesOf(log)
  return log.text:sub(log.first, log.last) .. log.tail
end

-- Go needs only the start of a long log to replay the batch, so the reply holds a summary of it. This
-- has what the summary is made from, by key. It has false for a log that must be returned whole,
-- because the batch refunds to it or reads it under two quotas.
local summaries = {}
local SUMMARY_FROM_SIZE = COUNTER_SIZE + 16 * ENTRY_SIZE

-- Returns the entries of a stored log that are still in the window, and what they add up to.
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
  local value, algorithm, window = values[key] or stored[key], q.algorithm, q.window
  local version, itsGeneration, storedAt, used, carry, blockOrWindow
  local entries, sameTTL = false, false
  if value and #value >= COUNTER_SIZE and (#value - COUNTER_SIZE) % ENTRY_SIZE == 0 then
    version, itsGeneration, storedAt, used, carry, blockOrWindow = read(COUNTER, value)
  end
  if version ~= VERSION then itsGeneration, storedAt, used, carry, blockOrWindow = 0, 0, 0, 0, 0 end

  local at = storedAt > now and storedAt or now
  local load, fraction = 0, 0
  if algorithm <= SLIDING then
    if storedAt < (q.start or at - at % window) then
      used, carry = 0, algorithm == SLIDING and storedAt >= at - at % window - window and used or 0
    else
      sameTTL = blockOrWindow == q.schedule and used > 0 and not values[key]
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
  return {q, room, used, false, itsGeneration, at, carry, blockOrWindow, entries, sameTTL}
end

-- Returns the value to store for a view, and its TTL. A TTL of 0 deletes the key.
local function encode(v)
  local q, at, used, carry, blockOrWindow = v[QUOTA], v[AT], v[USED], v[CARRY], v[BLOCK_OR_WINDOW]
  local blocked = blockOrWindow > now
  if used + carry == 0 and not blocked then return '', 0 end
  local value = pack(COUNTER, VERSION, v[GENERATION], at, used, carry, blocked and blockOrWindow or q.schedule)
  local idleAt = at + q.window
  if q.algorithm <= SLIDING then
    idleAt = q.keepUntil or idleAt - at % q.window + (q.algorithm == SLIDING and q.window or 0)
  elseif q.algorithm == LOG then
    local log = v[ENTRIES]
    value = value .. log.text:sub(log.first, log.last) .. log.tail -- This copies once less than entriesOf.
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

local function add(v, amount)
  local used = v[USED]
  if used == 0 and v[CARRY] == 0 then v[GENERATION] = generation end
  v[USED], v[ROOM], v[CHANGED] = used + amount, v[ROOM] - amount, true
  if v[QUOTA].algorithm == LOG and amount > 0 then append(v, amount) end
end

local function bookTurn(v, at, ownTurn, amount)
  if v[USED] == 0 then v[GENERATION] = generation end
  turns.book(v[ENTRIES], at, ownTurn, amount)
  v[USED], v[CHANGED] = v[ENTRIES].total, true
end

-- These are for the book: the checks that were repeats, and the charges that other operations replaced or saved.
local repeats, replaced = {}, {}

local function section(parts)
  local text = concat(parts)
  return pack('<I4', #text) .. text
end

local function finishEntry(refusals)
  local generations = {}
  for i = 1, #accountKeys / 3 do
    local key = read('<I3', accountKeys, 3 * i - 2)
    local v, value = views[key], stored[key] or ABSENT
    generations[i] = v and pack('<I3', v[GENERATION]) or (#value >= COUNTER_SIZE and value or ABSENT):sub(2, 4)
  end
  return entryStart .. pack('<I6', now) .. section(generations) .. section({concat(refusals), concat(repeats)}) .. section(replaced)
end

-- Writes what has changed, and returns the reply. That is the batch's number, the time, the numbers of
-- the refused checks, the sizes of the values that are not plain counters, and then what each key held.
local function commit(refusals)
  local entry = book and #refusals + #repeats < opCount and finishEntry(refusals)
  local sizes = {}
  for key = 2, #keys do
    local value = stored[key]
    if not value then
      stored[key] = ABSENT
    elseif #value ~= COUNTER_SIZE then
      if summaries[key] then
        value = summarise(value, summaries[key])
        stored[key] = value
      end
      sizes[#sizes + 1] = pack('<I3I4', key, #value)
    end
  end
  stored[1] = pack('<I6I6I3I3', sequence, now, #refusals, #sizes) .. concat(refusals) .. concat(sizes)
  local reply = concat(stored)

  for key, v in next, views do
    if v[CHANGED] and v[SAME_TTL] and v[BLOCK_OR_WINDOW] <= now then
      patches[key] = pack(AT_AND_USED, v[AT], v[USED])
    elseif v[CHANGED] then
      values[key], lifetimes[key] = encode(v)
    end
  end

  -- Nothing that can fail comes after the first write. A Redis that is read-only or out of memory refuses
  -- a script's first write and no later one, so the batch happens whole or not at all.
  call('SET', keys[1], reply, 'PX', book and '86400000' or '60000') -- A bill may hang on it until an outage ends.
  if entry then
    call('ZADD', books, string.format('%d', clock), bookName)
    call('ZADD', book, page, entry)
  end
  for key, patch in next, patches do
    call('SETRANGE', keys[key], AT_OFFSET, patch) -- This keeps the TTL, and costs half as much as a SET.
  end
  local lifetimeTexts = {} -- Counters under one quota share a lifetime, and turning a number into text is slow.
  for key, value in next, values do
    local lifetime = lifetimes[key]
    if lifetime <= 0 then
      call('DEL', keys[key])
    else
      lifetimeTexts[lifetime] = lifetimeTexts[lifetime] or string.format('%d', lifetime)
      call('SET', keys[key], value, 'PX', lifetimeTexts[lifetime])
    end
  end
  return reply
end

local function saveReceipt(key, expires, settled, charges)
  values[key], lifetimes[key] = pack(RECEIPT, VERSION, expires, settled) .. charges, expires - now
end

-- A batch of nothing but checks comes with the total that it asks of each key. If every counter has room
-- for its total and no id has a receipt, every check is admitted whatever the order, so none needs judging.
-- Returns whether that is so, and the generation of each counter if receipts are to be left.
local function chargeTotals()
  local cursor, generations, patchFor = 1, {}, {}
  for key = 2, #keys do
    local value, quota, total = stored[key], nil, nil
    quota, total, cursor = read('<I3I6', totals, cursor)
    local q, version, itsGeneration, storedAt, used, carry, blockOrWindow = quotas[quota], nil, nil, nil, nil, nil, nil
    if value and #value == COUNTER_SIZE then version, itsGeneration, storedAt, used, carry, blockOrWindow = read(COUNTER, value) end
    if not q then -- The key is a receipt's.
      if value then return false end
    -- A window that is in use, and has room even if the whole of the previous one counted, needs no view.
    elseif version == VERSION and blockOrWindow == q.schedule and q.algorithm <= SLIDING and used > 0 and storedAt <= now
      and storedAt >= (q.start or now - now % q.window) and used + carry + total <= q.capacity then
      used = used + total -- Many counters reach the same amount, and making a string is slow.
      local patch = patchFor[used] or pack(AT_AND_USED, now, used)
      patches[key], patchFor[used] = patch, patch
    else
      local v = newView(key, q)
      if v[ROOM] < total or v[AT] > now then return false end
      add(v, total)
      views[key], itsGeneration = v, v[GENERATION]
    end
    if idCount > 0 then generations[key] = itsGeneration or 0 end
  end
  return true, generations
end

-- Leaves the receipts of a batch that was admitted by its totals.
local function saveEveryReceipt(generations)
  local charges = {}
  for _ = 1, opCount do
    local _, id, keep, gateCount, key, amount, tag
    _, id, keep, gateCount, _, position = read(OPERATION, batch, position)
    for i = 1, gateCount do
      key, _, amount, tag, position = read(GATE, batch, position)
      if id > 0 then charges[i] = pack(CHARGE, tag, amount, now, generations[key]) end
    end
    if id > 0 then saveReceipt(id, now + keep, 0, concat(charges, '', 1, gateCount)) end
  end
end

if #totals > 0 then
  local admitted, generations = chargeTotals()
  if admitted and idCount > 0 then saveEveryReceipt(generations) end
  if admitted then return commit({}) end
  views, patches, summaries = {}, {}, {}
end

-- Replaces a key's view. That is needed for another quota, and after a refund, which leaves ROOM wrong.
local function rebuildView(key, q)
  local old = views[key]
  summaries[key] = false
  if old[CHANGED] then values[key], lifetimes[key] = encode(old) end
  views[key] = newView(key, q)
  return views[key]
end

local function refund(v, charged, chargedAt, amount)
  local q, at = v[QUOTA], v[AT]
  v[CHANGED] = true
  if q.algorithm <= SLIDING then
    local start = q.start or at - at % q.window
    if chargedAt >= start then
      v[USED] = max(0, v[USED] - amount)
    elseif chargedAt >= start - q.window then
      v[CARRY] = max(0, v[CARRY] - amount)
    end
  elseif q.wait then
    turns.refund(v[ENTRIES], charged, chargedAt, amount)
    v[USED] = v[ENTRIES].total
  elseif q.algorithm == TOKEN then
    local whole, fraction = minus(q, charged, 0, mulDiv(max(0, at - chargedAt), q.limit, q.window))
    if whole >= amount then whole, fraction = amount, 0 end
    v[USED], v[CARRY] = minus(q, v[USED], v[CARRY], whole, fraction)
  elseif q.algorithm == LOG and chargedAt + q.window > at then
    -- A binary search finds the first entry at or after the charge, which is the one that holds it.
    local entries = entriesOf(v[ENTRIES])
    local before, atMost = 0, #entries / ENTRY_SIZE
    while before < atMost do
      local middle = floor((before + atMost) / 2)
      if read(ENTRY, entries, middle * ENTRY_SIZE + 1) >= chargedAt then atMost = middle else before = middle + 1 end
    end
    local first = before * ENTRY_SIZE + 1
    if first > #entries then return end
    local admitted, held = read(ENTRY, entries, first)
    local rest = held > amount and pack(ENTRY, admitted, held - amount) or ''
    v[USED] = v[USED] - min(amount, held)
    v[ENTRIES] = {text = entries, first = 1, last = first - 1, tail = rest .. entries:sub(first + ENTRY_SIZE)}
  end
end

-- Returns when a receipt expires, whether it is settled, and its charges. Returns nil if there is none.
local function receiptOf(key)
  local value = values[key] or stored[key]
  if not value or #value < RECEIPT_SIZE or (#value - RECEIPT_SIZE) % CHARGE_SIZE ~= 0 then return nil end
  local version, expires, settled = read(RECEIPT, value)
  if version ~= VERSION or expires <= now then return nil end
  return expires, settled == 1, value:sub(RECEIPT_SIZE + 1)
end

-- These describe the gates of the operation at hand. A gate is open if it has room for its amount,
-- or for 1 if the amount is 0.
local gateKey, gateAmount, gateTag, gateOpen = {}, {}, {}, {}

-- These hold, for an open gate that gives turns, its own next turn and the one that the call is to take.
local gateOwnTurn, gateTurn = {}, {}

-- Closes each gate whose next turn is too late, and finds a turn that suits the others, as agreeOnTurn does in
-- Go. Returns whether the check is still admitted.
local function findTurn(gateCount, admitted)
  local turn, patience, enforced = now, 0, {}
  for i = 1, gateCount do
    local v = views[gateKey[i]]
    local q = v[QUOTA]
    gateOwnTurn[i] = q.wait and gateOpen[i] and turns.nextTurn(v[ENTRIES], max(gateAmount[i], 1), now + q.wait)
    gateTurn[i] = gateOwnTurn[i]
    if q.wait and not gateTurn[i] then
      gateOpen[i], admitted = false, admitted and q.shadow
    elseif q.wait and not q.shadow then
      turn, patience, enforced[#enforced + 1] = max(turn, gateTurn[i]), max(patience, q.wait), i
    elseif q.algorithm == LEAKY and not q.shadow then
      turn = max(turn, v[AT] + timeToDrain(q, v[USED], v[CARRY]))
    end
  end
  local moved = admitted
  while moved do
    moved = false
    for _, i in ipairs(enforced) do
      if gateTurn[i] < turn then gateTurn[i] = turns.roomFrom(views[gateKey[i]][ENTRIES], turn, max(gateAmount[i], 1)) end
      if gateTurn[i] > turn and gateTurn[i] > now + patience then
        gateOpen[i] = false
        return false
      end
      turn, moved = gateTurn[i], moved or gateTurn[i] > turn
    end
  end
  return admitted
end

local function startBlocks(gateCount)
  for i = 1, gateCount do
    local v = views[gateKey[i]]
    local q = v[QUOTA]
    if not gateOpen[i] and q.block > 0 and v[BLOCK_OR_WINDOW] <= now and max(gateAmount[i], 1) <= q.capacity then
      v[BLOCK_OR_WINDOW], v[ROOM], v[CHANGED] = now + q.block, -1, true
    end
  end
end

-- Every receipt is put together in this one list, since making a table costs more than a gate does.
local packedCharges = {}

local function chargeWithReceipt(gateCount)
  local count = 0
  for i = 1, gateCount do
    if gateOpen[i] then
      local v, amount, at, itsGeneration = views[gateKey[i]], gateAmount[i], 0, 0
      if amount > 0 and turns and v[QUOTA].wait then
        bookTurn(v, gateTurn[i], gateOwnTurn[i], amount)
        at, itsGeneration = gateTurn[i], v[GENERATION]
      elseif amount > 0 then
        at = v[AT] + (v[QUOTA].algorithm == LEAKY and timeToDrain(v[QUOTA], v[USED], v[CARRY]) or 0)
        add(v, amount)
        itsGeneration = v[GENERATION]
      end
      count = count + 1
      packedCharges[count] = pack(CHARGE, gateTag[i], amount, at, itsGeneration)
    end
  end
  return concat(packedCharges, '', 1, count)
end

local function noteCharges(op, charges, expires)
  if book then
    replaced[#replaced + 1] = pack('<I3I4', op, RECEIPT_SIZE + #charges) .. pack(RECEIPT, VERSION, expires, 0) .. charges
  end
end

local function adjust(op, gateCount, charges, expires)
  noteCharges(op, charges, expires)
  local gateOfTag = {}
  for i = 1, gateCount do gateOfTag[gateTag[i]] = i end
  for first = 1, #charges, CHARGE_SIZE do
    local tag, charged, chargedAt, itsGeneration = read(CHARGE, charges, first)
    local key, amount = gateKey[gateOfTag[tag]], gateAmount[gateOfTag[tag]]
    local v = views[key]
    if v and amount > charged and v[QUOTA].wait then
      bookTurn(v, chargedAt, now, amount - charged)
    elseif v and amount > charged then
      add(v, min(amount - charged, MAX_VALUE - 1 - v[USED]))
    elseif v and amount < charged and v[GENERATION] == itsGeneration and v[USED] + v[CARRY] > 0 then
      refund(v, charged, chargedAt, charged - amount)
      rebuildView(key, v[QUOTA])
    end
  end
end

local refusals = {}
for op = 1, opCount do
  local kind, id, keep, gateCount, given
  kind, id, keep, gateCount, given, position = read(OPERATION, batch, position)
  local admitted, allOpen, waits = true, true, false
  for i = 1, gateCount do
    local key, quota, amount
    key, quota, amount, gateTag[i], position = read(GATE, batch, position)
    local v, q = views[key], quotas[quota]
    if not v then
      v = newView(key, q)
      views[key] = v
    elseif v[QUOTA] ~= q then
      v = rebuildView(key, q)
    end
    local open = v[ROOM] >= amount and v[ROOM] > 0
    if not open then
      admitted, allOpen = admitted and q.shadow, false
      local summary = summaries[key]
      if summary and amount <= q.capacity then
        summary.shortfall = max(summary.shortfall, v[USED] + max(amount, 1) - q.capacity)
      end
    end
    gateKey[i], gateAmount[i], gateOpen[i], waits = key, amount, open, waits or turns and q.wait
  end
  if waits and (kind == CHECK or kind == START_BLOCKS) then admitted, allOpen = findTurn(gateCount, admitted), false end
  if kind ~= CHECK then generation = (generation + 1) % 2 ^ 24 end -- The replay in Go does the same.
  local expires, settled, charges
  if id > 0 then expires, settled, charges = receiptOf(id) end

  if kind == CHECK and not expires then
    if not allOpen then startBlocks(gateCount) end
    if not admitted then
      refusals[#refusals + 1] = pack('<I3', op)
    elseif id > 0 then
      saveReceipt(id, now + keep, 0, chargeWithReceipt(gateCount))
    elseif waits then
      chargeWithReceipt(gateCount)
    else
      for i = 1, gateCount do
        if gateOpen[i] and gateAmount[i] > 0 then add(views[gateKey[i]], gateAmount[i]) end
      end
    end
  elseif kind == CHECK then
    repeats[#repeats + 1] = pack('<I3', op)
  elseif (kind == SETTLE or kind == VOID) and expires then
    if not settled then adjust(op, gateCount, charges, expires) end
    saveReceipt(id, kind == VOID and now or expires, 1, '')
  elseif kind == START_BLOCKS then
    startBlocks(gateCount)
  elseif kind == ADJUST then
    adjust(op, gateCount, given, 0)
  elseif kind == SAVE_RECEIPT and not expires then
    saveReceipt(id, now + keep, 0, given)
    noteCharges(op, given, 0)
  elseif kind == RESET then
    for i = 1, gateCount do
      local key = gateKey[i]
      views[key], summaries[key], values[key], lifetimes[key] = nil, false, '', 0
    end
  end
end
return commit(refusals)
