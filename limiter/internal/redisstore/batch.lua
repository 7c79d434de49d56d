-- The third part of the script that values.lua begins. It charges the batch's totals, and writes what has changed.

-- A counter that only checks ask for, and that has room for all of them, is open to each whatever their order.
-- It is charged its total at once, and this holds its generation. Every other counter is tight.
local chargedWhole = {}

-- Finishes the entry for the book. uncharged lists the checks that were refused or were repeats, and replaced the
-- charges that other operations replaced or saved.
local finishEntry = book and function(uncharged, replaced)
  local entryStart, accountKeys, generations = ARGV[7], ARGV[8], {}
  for i = 1, #accountKeys / 3 do
    local key = read('<I3', accountKeys, 3 * i - 2)
    local known, value = chargedWhole[key] or views[key] and views[key][GENERATION], stored[key] or ABSENT
    generations[i] = known and pack('<I3', known) or (#value >= COUNTER_SIZE and value or ABSENT):sub(2, 4)
  end
  return entryStart .. pack('<I6I4c0I4c0I4c0', now, 3 * #generations, concat(generations), #uncharged, uncharged, #replaced, replaced)
end

-- Writes what has changed, and returns the reply. That is the batch's number, the time, the numbers of
-- the refused checks, the sizes of the values that are not plain, and then what each key held.
local function commit(refusals, repeats, replaced)
  local entry = book and #refusals + #repeats < 3 * opCount and finishEntry(refusals .. repeats, replaced)
  local sizes = {}
  for nth = 1, #unusual do
    local key = unusual[nth]
    local value = stored[key]
    if value then
      value = summaries[key] and summarise(value, summaries[key]) or value
      sizes[#sizes + 1] = pack('<I3I4', key, #value)
    end
    stored[key] = value or ABSENT
  end
  stored[0] = pack('<I6I6I3I3', sequence, now, #refusals / 3, #sizes) .. refusals .. concat(sizes)
  local reply = concat(stored, '', 0, lastKey)

  for key, v in next, views do
    if v[CHANGED] then values[key], lifetimes[key] = encode(v) end
  end

  -- Nothing that can fail comes after the first write. A Redis that is read-only or out of memory refuses
  -- a script's first write and no later one, so the batch happens whole or not at all.
  call('SET', sender, reply, 'PX', book and '86400000' or '60000') -- A bill may hang on it until an outage ends.
  if entry then
    call('ZADD', books, string.format('%d', clock), ARGV[5])
    call('ZADD', book, ARGV[6], entry)
  end
  saveAll()
  return reply
end

for _, q in ipairs(quotas) do
  if q.algorithm <= SLIDING then
    q.current, q.dropAt = q.start or now - now % q.window, clock + max(windowIdleAt(q, now) - now, 0) + EXPIRY_GRACE
  end
end

-- Returns the counter's generation, or nothing if it is tight.
local function chargeTotal(key, q, total)
  local value, start, isOwn = stored[key] or ABSENT, q.current, hasOwnKey[key]
  -- A window that has room even if the whole of the previous one counted needs no view.
  if start and #value == (isOwn and COUNTER_SIZE or PLAIN_SIZE) then
    local version, itsGeneration, at, used, carry, blockOrWindow, dropAt = read(isOwn and COUNTER or PLAIN, value)
    if at < start then used, carry = 0, q.algorithm == SLIDING and at >= start - q.window and used or 0 end
    if (version == VERSION and (isOwn or dropAt > clock) or value == ABSENT)
      and at <= now and blockOrWindow <= now and used + carry + total <= q.capacity then
      if used + carry == 0 then itsGeneration = generation end
      -- A counter leaves its own key only as a window begins. What stays behind there has no more to count, and expires.
      if isOwn == nil or (at < start and counters.hasRoom) then
        plainFields[key] = pack(PLAIN, VERSION, itsGeneration, now, used + total, carry, q.schedule, q.dropAt)
      else
        values[key], lifetimes[key] = pack(COUNTER, VERSION, itsGeneration, now, used + total, carry, q.schedule), q.dropAt - clock
      end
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

-- toJudge has the position in the batch of each operation that has to be judged, by its number.
local toJudge = {}

local function judgeAll(link)
  while link > 0 do
    local op, at
    op, at, link = read(LINK, links, link)
    toJudge[op] = position + at
  end
end

for key = 1, lastCounter do
  local quota, total, cursor = read(TOTAL, totals, (key - 1) * TOTAL_SIZE + 1)
  local itsGeneration = quota > 0 and chargeTotal(key, quotas[quota], total)
  chargedWhole[key] = itsGeneration
  if not itsGeneration then judgeAll((read('<I4', totals, cursor))) end
end

-- A check with a new id and no tight counter is admitted. Go has drafted its receipt, all but the times and generations.
local cursor, keyLists, layouts = lastCounter * TOTAL_SIZE + 1, {}, {}
for key = lastCounter + 1, lastKey do
  local op, link, keep, charges
  op, link, keep, charges, cursor = read(RECEIPT_DRAFT, totals, cursor)
  local count = #charges / BRIEF_CHARGE_SIZE
  if op == 0 or stored[key] or toJudge[op] then
    judgeAll(link)
  else
    if not layouts[count] then keyLists[count], layouts[count] = '<' .. ('I3'):rep(count), BRIEF_RECEIPT .. 'c0' .. ('I3'):rep(count) end
    local list = {read(keyLists[count], totals, cursor)}
    for i = 1, count do list[i] = chargedWhole[list[i]] end
    values[key], lifetimes[key] = pack(layouts[count], BRIEF, now + keep, 0, now, charges, unpack(list, 1, count)), keep
  end
  cursor = cursor + 3 * count
end

-- Lua makes each function anew on every run, so returning before those of judge.lua saves a lone check a quarter of its time.
if not next(toJudge) then return commit('', '', '') end
