-- The last part of the script that values.lua begins. It runs, in order, the operations that the totals left open.

local function bookTurn(v, at, ownTurn, amount)
  if v[USED] == 0 then v[GENERATION] = nextGenerations[v[KEY]] or generation end
  turns.book(v[ENTRIES], at, ownTurn, amount)
  v[USED], v[CHANGED] = v[ENTRIES].total, true
end

-- Replaces a key's view. That is needed for another quota, and after a refund, which leaves ROOM wrong.
local function rebuildView(key, q)
  local old = views[key]
  summaries[key] = false
  if old[CHANGED] then values[key], lifetimes[key] = encode(old) end
  views[key] = newView(key, q)
  return views[key]
end

local function viewOf(key, q)
  local v = views[key]
  if v then return v[QUOTA] == q and v or rebuildView(key, q) end
  views[key] = newView(key, q)
  return views[key]
end

local function refund(v, charged, chargedAt, amount)
  local q, at = v[QUOTA], v[AT]
  v[CHANGED] = true
  if q.algorithm <= SLIDING then
    local start = q.start or at - at % q.window
    if chargedAt >= start and amount < v[USED] and v[BLOCK_OR_WINDOW] <= now then -- The usual case keeps its view.
      v[USED], v[ROOM] = v[USED] - amount, v[ROOM] + amount
      return
    elseif chargedAt >= start then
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
    local log = v[ENTRIES]
    local entries = log.text:sub(log.first, log.last) .. log.tail
    local before, atMost = 0, #entries / ENTRY_SIZE
    while before < atMost do
      local middle = floor((before + atMost) / 2)
      if read(ENTRY, entries, middle * ENTRY_SIZE + 1) >= chargedAt then atMost = middle else before = middle + 1 end
    end
    local first = before * ENTRY_SIZE + 1
    if first <= #entries then
      local admitted, held = read(ENTRY, entries, first)
      local rest = held > amount and pack(ENTRY, admitted, held - amount) or ''
      v[USED] = v[USED] - min(amount, held)
      v[ENTRIES] = {text = entries, first = 1, last = first - 1, tail = rest .. entries:sub(first + ENTRY_SIZE)}
    end
  end
  rebuildView(v[KEY], q)
end

local function saveReceipt(key, expires, settled, charges)
  values[key], lifetimes[key] = pack(RECEIPT, VERSION, expires, settled) .. charges, expires - now
end

-- Returns a receipt, when it expires and whether it is settled. Returns nil if there is none.
local function receiptOf(key)
  local value = values[key] or stored[key]
  if not value or #value < RECEIPT_SIZE then return nil end
  local version, expires, settled = read(RECEIPT, value)
  local isWhole = version == VERSION and (#value - RECEIPT_SIZE) % CHARGE_SIZE == 0
    or version == BRIEF and #value >= BRIEF_SIZE and (#value - BRIEF_SIZE) % (BRIEF_CHARGE_SIZE + GENERATION_SIZE) == 0
  if isWhole and expires > now then return value, expires, settled == 1 end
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

-- These are for the book: the checks that were repeats, and the charges that other operations replaced or saved.
local repeats, replaced = {}, {}

local function noteReceipt(op, receipt)
  if book then replaced[#replaced + 1] = pack('<I3I4', op, #receipt) .. receipt end
end

local function indexByTag(gateCount)
  local gateOfTag = {}
  for i = 1, gateCount do gateOfTag[gateTag[i]] = i end
  return gateOfTag
end

-- As a rule the charges are in the order of the gates, and most are right already, so those need no view.
local function adjust(op, gateCount, receipt)
  noteReceipt(op, receipt)
  local isBrief, gateOfTag = receipt:byte() == BRIEF, nil
  local layout, cursor, count = CHARGE, RECEIPT_SIZE + 1, (#receipt - RECEIPT_SIZE) / CHARGE_SIZE
  if isBrief then layout, cursor, count = BRIEF_CHARGE, BRIEF_SIZE + 1, (#receipt - BRIEF_SIZE) / (BRIEF_CHARGE_SIZE + GENERATION_SIZE) end
  for nth = 1, count do
    local i, tag, charged, chargedAt, itsGeneration = nth, read(layout, receipt, cursor)
    cursor = cursor + (isBrief and BRIEF_CHARGE_SIZE or CHARGE_SIZE)
    if i > gateCount or gateTag[i] ~= tag then
      gateOfTag = gateOfTag or indexByTag(gateCount)
      i = gateOfTag[tag]
    end
    if i and gateAmount[i] ~= charged then
      if isBrief then
        chargedAt = read('<I6', receipt, RECEIPT_SIZE + 1)
        itsGeneration = read('<I3', receipt, #receipt - (count - nth + 1) * GENERATION_SIZE + 1)
      end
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
  local receipt, expires, settled
  if id > 0 then receipt, expires, settled = receiptOf(id) end
  if (kind == SETTLE or kind == VOID) and expires then
    if not settled then adjust(op, gateCount, receipt) end
    saveReceipt(id, kind == VOID and now or expires, 1, '')
  elseif kind == PEEK then -- It changes nothing, but a log's summary has to answer it.
    judge(kind, gateCount)
  elseif kind == START_BLOCKS then
    judge(kind, gateCount)
    startBlocks(gateCount)
  elseif kind == ADJUST then
    adjust(op, gateCount, pack(RECEIPT, VERSION, 0, 0) .. given)
  elseif kind == SAVE_RECEIPT and not expires then
    saveReceipt(id, now + keep, 0, given)
    noteReceipt(op, pack(RECEIPT, VERSION, 0, 0) .. given)
  end
  for i = 1, gateCount do
    local key = gateKey[i]
    if kind == RESET then views[key], summaries[key], values[key], lifetimes[key] = nil, false, '', 0 end
    nextGenerations[key] = (generation + op) % 2 ^ 24
  end
end

for op = 1, opCount do
  if toJudge[op] then
    local kind, id, keep, gateCount, given, cursor = read(OPERATION, batch, toJudge[op])
    for i = 1, gateCount do
      local quota
      gateTag[i], gateAmount[i], quota, gateKey[i], cursor = read(GATE, batch, cursor)
      gateQuota[i] = quotas[quota]
    end
    if kind == CHECK then check(op, id, keep, gateCount) else applyOther(op, kind, id, keep, gateCount, given) end
  end
end

for key, amount in next, unspent do
  local quota, total = read(TOTAL, totals, (key - 1) * TOTAL_SIZE + 1)
  views[key], plainFields[key], values[key] = nil, nil, nil
  if total > amount then chargeTotal(key, quotas[quota], total - amount) end
end
return commit(concat(refusals), concat(repeats), concat(replaced))
