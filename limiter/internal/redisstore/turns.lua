-- The timetables of buckets that give turns. This follows store/turns.go, which explains them. It is put in front
-- of counters.lua, which calls it only for a batch that has such a bucket.
--
-- After the counter's head come pacedUntil and how far the pace is ahead, and then the bookings: each is its
-- start, its amount, its end and a zero. They stay packed, and are read only where they are needed.
local function timetables(mulDiv)
  local PACE, PACE_SIZE, BOOKING, SIZE = '<I6I6', 12, '<I6I6I6I6', 24
  local TOKEN, MAX_VALUE, UNLIMITED = 4, 2 ^ 47, 2 ^ 46
  local MARGIN_SHARE, MAX_MARGIN, MAX_BOOKINGS, NEAR_SHARE, FAR_SHARE = 40, 100, 512, 100, 200
  local pack, read, floor, min, max = struct.pack, struct.unpack, math.floor, math.min, math.max
  local M = {}

  local function millis(micros) return (micros - micros % 1000) / 1000 end

  local function setPace(t, micros)
    if t.bookings == '' then micros, t.pacedUntil = 0, 0 end
    t.pace = min(max(micros, t.now * 1000), t.now * 1000 + MAX_VALUE)
  end

  local function microsFor(t, amount) return min((mulDiv(amount, t.span * 1000, max(t.q.limit, 1))), MAX_VALUE) end

  local function lead(t, amount) return t.q.algorithm == TOKEN and microsFor(t, max(0, t.q.capacity - amount)) or 0 end

  -- Returns the position of the first booking that ends at or after a moment.
  local function endingFrom(t, at)
    local before, atMost = 0, #t.bookings / SIZE
    while before < atMost do
      local middle = floor((before + atMost) / 2)
      if read('<I6', t.bookings, middle * SIZE + 13) >= at then atMost = middle else before = middle + 1 end
    end
    return before * SIZE + 1
  end

  local function paceUpTo(t, at)
    for position = endingFrom(t, t.pacedUntil + 1), #t.bookings, SIZE do
      local first, amount = read(BOOKING, t.bookings, position)
      if first > max(at, millis(t.pace) + 1) then return end
      if first > t.pacedUntil then
        t.pace, t.pacedUntil = min(max(t.pace, first * 1000) + microsFor(t, amount), t.now * 1000 + MAX_VALUE), first
      end
    end
  end

  -- The timetable is in a counter's value from the position given.
  function M.open(q, value, position, storedAt, total, now)
    local span = q.window + min(floor(q.window / MARGIN_SHARE), MAX_MARGIN)
    local t = {q = q, now = now, span = span, pace = 0, pacedUntil = 0, bookings = '', total = 0}
    if (#value - position + 1) % SIZE == PACE_SIZE and #value >= position then
      local pacedUntil, ahead = read(PACE, value, position)
      t.pacedUntil, t.pace, t.total, t.bookings = pacedUntil, storedAt * 1000 + ahead, total, value:sub(position + PACE_SIZE)
    end
    paceUpTo(t, now)
    local kept = endingFrom(t, now - span + 1)
    for old = 1, kept - 1, SIZE do t.total = t.total - read('<I6', t.bookings, old + 6) end
    if kept > 1 then t.bookings = t.bookings:sub(kept) end
    setPace(t, t.pace)
    return t
  end

  -- Returns what follows the counter's head, and when the last booking stops counting.
  function M.encode(t)
    if t.bookings == '' then return '', t.now end
    return pack(PACE, t.pacedUntil, t.pace - t.now * 1000) .. t.bookings, read('<I6', t.bookings, #t.bookings - 11) + t.span
  end

  function M.roomFrom(t, at, amount)
    local q, bookings, span = t.q, t.bookings, t.span
    local room = max(0, q.limit + (q.algorithm == TOKEN and q.capacity or 0) - amount)
    if t.total <= room or q.capacity == UNLIMITED then return at end
    local oldest, sum = endingFrom(t, at - span + 1), 0
    for newest = oldest, #bookings, SIZE do
      local first, booked = read('<I6I6', bookings, newest)
      if first >= at + span then break end
      sum = sum + booked
      while sum > room do
        local leaving, last = read('<I6I6', bookings, oldest + 6)
        if first < last + span then at = max(at, last + span) end
        sum, oldest = sum - leaving, oldest + SIZE
      end
    end
    return at
  end

  -- Returns nothing if the turn is after the latest moment.
  function M.nextTurn(t, amount, latest)
    local at = t.now
    if t.q.capacity ~= UNLIMITED then at = max(at, millis(t.pace - lead(t, amount))) end
    if at <= latest then at = M.roomFrom(t, at, amount) end
    return at <= latest and at or nil
  end

  local function merge(t, lastTurn)
    local bookings, span, pace, merged = t.bookings, t.span, millis(t.pace), {}
    local first, amount, last = read(BOOKING, bookings)
    local near = floor(span / NEAR_SHARE)
    local far = max(near, floor((read('<I6', bookings, #bookings - 11) - first) / FAR_SHARE))
    for position = SIZE + 1, #bookings, SIZE do
      local nextFirst, nextAmount, nextLast = read(BOOKING, bookings, position)
      local isNear = (nextLast >= lastTurn - span and first <= lastTurn + span) or (nextLast >= pace - span and first <= pace + span)
      if nextLast - first <= (isNear and near or far) then
        last, amount = nextLast, amount + nextAmount
      else
        merged[#merged + 1] = pack(BOOKING, first, amount, last, 0)
        first, amount, last = nextFirst, nextAmount, nextLast
      end
    end
    t.bookings = table.concat(merged) .. pack(BOOKING, first, amount, last, 0)
  end

  -- Returns the start, amount and end of the booking that holds a moment, or else of an empty one, and the
  -- positions of that booking and of the next.
  local function bookingAt(t, at)
    local position = endingFrom(t, at)
    if position <= #t.bookings then
      local first, amount, last = read(BOOKING, t.bookings, position)
      if first <= at then return first, amount, last, position, position + SIZE end
    end
    return at, 0, at, position, position
  end

  function M.book(t, at, ownTurn, amount)
    at, ownTurn = max(at, t.now), max(ownTurn, t.now)
    paceUpTo(t, ownTurn - 1)
    amount = min(amount, MAX_VALUE - 1 - t.total)
    local first, held, last, position, after = bookingAt(t, at)
    t.bookings = t.bookings:sub(1, position - 1) .. pack(BOOKING, first, held + amount, last, 0) .. t.bookings:sub(after)
    t.total = t.total + amount
    if first <= t.pacedUntil then setPace(t, max(t.pace, ownTurn * 1000) + microsFor(t, amount)) end
    paceUpTo(t, ownTurn)
    if #t.bookings > MAX_BOOKINGS * SIZE then merge(t, at) end
  end

  function M.refund(t, charged, chargedAt, amount)
    local first, held, last, position, after = bookingAt(t, chargedAt)
    if position == after then return end
    local givenUp = amount == charged and chargedAt > t.now
    amount = min(amount, held)
    local rest = held > amount and pack(BOOKING, first, held - amount, last, 0) or ''
    t.bookings, t.total = t.bookings:sub(1, position - 1) .. rest .. t.bookings:sub(after), t.total - amount
    local freed = chargedAt * 1000 + lead(t, amount)
    if givenUp and freed < t.pace then
      t.pacedUntil = min(t.pacedUntil, chargedAt - 1)
      setPace(t, freed)
    else
      setPace(t, t.pace - (first <= t.pacedUntil and microsFor(t, amount) or 0))
    end
    paceUpTo(t, t.now)
  end

  return M
end

