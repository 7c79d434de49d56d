-- The second part of the script that counters.lua begins. It charges the batch's totals, and writes what has changed.

-- A counter that only checks ask for, and that has room for all of them, is open to each whatever their order.
-- It is charged its total at once, and this holds its generation. Every other counter is tight.
local chargedWhole = {}

-- Finishes the entry for the book. uncharged lists the checks that were refused or were repeats, and replaced the
-- charges that other operations replaced or saved.
local finishEntry = book and function(uncharged, replaced)
  local generations = {}
  for i = 1, #accountKeys / 3 do
    local key = read('<I3', accountKeys, 3 * i - 2)
    local known, value = chargedWhole[key] or views[key] and views[key][GENERATION], stored[key] or ABSENT
    generations[i] = known and pack('<I3', known) or (#value >= COUNTER_SIZE and value or ABSENT):sub(2, 4)
  end
  return entryStart .. pack('<I6I4c0I4c0I4c0', now, 3 * #generations, concat(generations), #uncharged, uncharged, #replaced, replaced)
end

-- Writes what has changed, and returns the reply. That is the batch's number, the time, the numbers of
-- the refused checks, the sizes of the values that are not plain counters, and then what each key held.
local function commit(refusals, repeats, replaced)
  local entry = book and #refusals + #repeats < 3 * opCount and finishEntry(refusals .. repeats, replaced)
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
  stored[1] = pack('<I6I6I3I3', sequence, now, #refusals / 3, #sizes) .. refusals .. concat(sizes)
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

-- toJudge is then given the position in the batch of each operation that is left, by its number.
local toJudge, anyToJudge = chargeTotals(), false
if bareChecks < opCount or next(toJudge) then
  -- A gate is laid out as a charge is, so the receipt of a check that needs no judging takes one call to read and
  -- one to pack. These hold the formats for that, by the number of gates.
  local gateLists, receipts = {}, {}
  for op = 1, opCount do
    local kind, id, keep, gateCount, _, gates = read(OPERATION, batch, position)
    if kind ~= CHECK or toJudge[op] then
      toJudge[op], anyToJudge = position, true
    elseif id > 0 then
      if not receipts[gateCount] then gateLists[gateCount], receipts[gateCount] = GATE:rep(gateCount), RECEIPT .. CHARGE:rep(gateCount) end
      local fields = {read(gateLists[gateCount], batch, gates)}
      for i = 4, 4 * gateCount, 4 do fields[i - 1], fields[i] = now, chargedWhole[fields[i]] end
      values[id], lifetimes[id] = pack(receipts[gateCount], VERSION, now + keep, 0, unpack(fields, 1, 4 * gateCount)), keep
    end
    position = gates + gateCount * GATE_SIZE
  end
end
-- Lua makes each function anew on every run, so returning before those of judge.lua saves a lone check a quarter of its time.
if not anyToJudge then return commit('', '', '') end
