-- The second half of the script that counters.lua begins: it charges the batch's totals, judges the operations
-- that those leave open, and writes what has changed.

-- A counter that only checks ask for, and that has room for all of them, is open to each whatever their order.
-- It is charged its total at once, and this holds its generation. Every other counter is tight.
local chargedWhole = {}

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
    local known, value = chargedWhole[key] or views[key] and views[key][GENERATION], stored[key] or ABSENT
    generations[i] = known and pack('<I3', known) or (#value >= COUNTER_SIZE and value or ABSENT):sub(2, 4)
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

-- Many counters reach the same amount, and making a string is slow.
local patchFor = {}

-- Returns the counter's generation, or nothing if it is tight.
local function chargeTotal(key, q, total)
  local value = stored[key]
  if not value and total <= q.capacity then -- New counters under one quota are alike, so one view serves them all.
    if q.newTotal ~= total then
      local v = newView(key, q)
      add(v, total)
      q.newTotal, q.newValue, q.newLifetime = total, encode(v)
    end
    values[key], lifetimes[key] = q.newValue, q.newLifetime
    return generation
  elseif value and #value == COUNTER_SIZE and q.algorithm <= SLIDING then
    -- A window that is in use, and has room even if the whole of the previous one counted, needs no view.
    local version, itsGeneration, storedAt, used, carry, blockOrWindow = read(COUNTER, value)
    if version == VERSION and blockOrWindow == q.schedule and used > 0 and storedAt <= now
      and storedAt >= (q.start or now - now % q.window) and used + carry + total <= q.capacity then
      used = used + total
      local patch = patchFor[used] or pack(AT_AND_USED, now, used)
      patches[key], patchFor[used] = patch, patch
      return itsGeneration
    end
  end
  local v = newView(key, q)
  views[key] = v
  if v[ROOM] >= total and v[AT] == now then
    add(v, total)
    return v[GENERATION]
  end
end

local function totalOf(key) return read(TOTAL, totals, (key - 2) * TOTAL_SIZE + 1) end

-- Returns the checks that have to be judged: those with a tight counter, or with an id that may have a receipt.
local function chargeTotals()
  local toJudge, cursor = {}, 1
  for key = 2, #keys do
    local quota, total, link
    quota, total, link, cursor = read(TOTAL, totals, cursor)
    local passes
    if quota > 0 then
      passes = chargeTotal(key, quotas[quota], total)
      chargedWhole[key] = passes
    else
      passes = total > 0 and not stored[key]
    end
    while not passes and link > 0 do
      local op
      op, link = read(LINK, links, link)
      toJudge[op] = true
    end
  end
  return toJudge
end

-- The formats that read all of a check's gates at once, and that pack its receipt, by the number of gates.
local gateLists, receipts = {}, {}

-- A gate is laid out as a charge is, so a check that needs no judging takes one call to read and one to pack.
local function saveUnjudgedReceipt(id, keep, gateCount)
  if not receipts[gateCount] then gateLists[gateCount], receipts[gateCount] = GATE:rep(gateCount), RECEIPT .. CHARGE:rep(gateCount) end
  local fields = {read(gateLists[gateCount], batch, position)}
  for i = 4, 4 * gateCount, 4 do fields[i - 1], fields[i] = now, chargedWhole[fields[i]] end
  values[id], lifetimes[id] = pack(receipts[gateCount], VERSION, now + keep, 0, unpack(fields, 1, 4 * gateCount)), keep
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
local gateKey, gateQuota, gateAmount, gateTag, gateOpen = {}, {}, {}, {}, {}

-- These hold, for an open gate that gives turns, its own next turn and the one that the call is to take.
local gateOwnTurn, gateTurn = {}, {}

-- Closes each gate whose next turn is too late, and finds a turn that suits the others, as agreeOnTurn does in
-- Go. Returns whether the check is still admitted.
local function findTurn(gateCount, admitted)
  local turn, patience, enforced = now, 0, {}
  for i = 1, gateCount do
    local v, q = views[gateKey[i]], gateQuota[i]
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
    local v, q = views[gateKey[i]], gateQuota[i]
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
      if chargedWhole[gateKey[i]] then
        at, itsGeneration = now, chargedWhole[gateKey[i]]
      elseif amount > 0 and turns and v[QUOTA].wait then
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

local function indexByTag(gateCount)
  local gateOfTag = {}
  for i = 1, gateCount do gateOfTag[gateTag[i]] = i end
  return gateOfTag
end

-- As a rule the charges are in the order of the gates, and most are right already, so those need no view.
local function adjust(op, gateCount, charges, expires)
  noteCharges(op, charges, expires)
  local gateOfTag
  for nth = 1, #charges / CHARGE_SIZE do
    local i, tag, charged, chargedAt, itsGeneration = nth, read(CHARGE, charges, (nth - 1) * CHARGE_SIZE + 1)
    if i > gateCount or gateTag[i] ~= tag then
      gateOfTag = gateOfTag or indexByTag(gateCount)
      i = gateOfTag[tag]
    end
    if i and gateAmount[i] ~= charged then
      local v, amount = viewOf(gateKey[i], gateQuota[i]), gateAmount[i]
      if amount > charged and v[QUOTA].wait then
        bookTurn(v, chargedAt, now, amount - charged)
      elseif amount > charged then
        add(v, min(amount - charged, MAX_VALUE - 1 - v[USED]))
      elseif v[GENERATION] == itsGeneration and v[USED] + v[CARRY] > 0 then
        refund(v, charged, chargedAt, charged - amount)
      end
    end
  end
end

-- Says which gates are open. Returns whether the check is admitted, and whether any gate gives turns.
local function judge(kind, gateCount)
  local admitted, waits = true, false
  for i = 1, gateCount do
    local key, q, amount, open = gateKey[i], gateQuota[i], gateAmount[i], true
    if not chargedWhole[key] then
      local v = viewOf(key, q)
      open, waits = v[ROOM] >= amount and v[ROOM] > 0, waits or q.wait
      local summary = not open and summaries[key]
      if summary and amount <= q.capacity then
        summary.shortfall = max(summary.shortfall, v[USED] + max(amount, 1) - q.capacity)
      end
    end
    gateOpen[i], admitted = open, admitted and (open or q.shadow)
  end
  if waits and kind ~= PEEK then admitted = findTurn(gateCount, admitted) end
  return admitted, waits
end

-- unspent is the part of a counter's total that belongs to checks which were refused or were repeats.
local refusals, unspent = {}, {}

local function check(op, id, keep, gateCount)
  local admitted, waits = judge(CHECK, gateCount)
  if id > 0 and receiptOf(id) then
    repeats[#repeats + 1], admitted = pack('<I3', op), false
  else
    startBlocks(gateCount)
    if not admitted then refusals[#refusals + 1] = pack('<I3', op) end
  end
  if admitted and id > 0 then return saveReceipt(id, now + keep, 0, chargeWithReceipt(gateCount)) end
  if admitted and waits then return chargeWithReceipt(gateCount) end
  for i = 1, gateCount do
    local key, amount = gateKey[i], gateAmount[i]
    if chargedWhole[key] then
      if not admitted then unspent[key] = (unspent[key] or 0) + amount end
    elseif admitted and gateOpen[i] and amount > 0 then
      add(views[key], amount)
    end
  end
end

local function applyOther(op, kind, id, keep, gateCount, given)
  local expires, settled, charges
  if id > 0 then expires, settled, charges = receiptOf(id) end
  if (kind == SETTLE or kind == VOID) and expires then
    if not settled then adjust(op, gateCount, charges, expires) end
    saveReceipt(id, kind == VOID and now or expires, 1, '')
  elseif kind == PEEK then -- It changes nothing, but a log's summary has to answer it.
    judge(kind, gateCount)
  elseif kind == START_BLOCKS then
    judge(kind, gateCount)
    startBlocks(gateCount)
  elseif kind == ADJUST then
    adjust(op, gateCount, given, 0)
  elseif kind == SAVE_RECEIPT and not expires then
    saveReceipt(id, now + keep, 0, given)
    noteCharges(op, given, 0)
  end
  for i = 1, gateCount do
    local key = gateKey[i]
    if kind == RESET then views[key], summaries[key], values[key], lifetimes[key] = nil, false, '', 0 end
    generationOffsets[key] = op
  end
end

local toJudge = chargeTotals()
if bareChecks == opCount and not next(toJudge) then return commit(refusals) end

for op = 1, opCount do
  local kind, id, keep, gateCount, given
  kind, id, keep, gateCount, given, position = read(OPERATION, batch, position)
  if kind == CHECK and not toJudge[op] then
    if id > 0 then saveUnjudgedReceipt(id, keep, gateCount) end
    position = position + gateCount * GATE_SIZE
  else
    for i = 1, gateCount do
      local quota
      gateTag[i], gateAmount[i], quota, gateKey[i], position = read(GATE, batch, position)
      gateQuota[i] = quotas[quota]
    end
    if kind == CHECK then check(op, id, keep, gateCount) else applyOther(op, kind, id, keep, gateCount, given) end
  end
end

for key, amount in next, unspent do
  local quota, total = totalOf(key)
  views[key], patches[key], values[key] = nil, nil, nil
  if total > amount then chargeTotal(key, quotas[quota], total - amount) end
end
return commit(refusals)
