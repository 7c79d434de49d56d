-- Applies one batch of operations to counters. It follows store.Transaction, but only as far as state
-- changes. It returns what the keys held before, and Go replays the batch to get the remainders and waits.
-- Redis has one thread for all replicas, so the script does as little as it can for a check that is admitted.
--
-- This part finds and saves the stored values. counters.lua, batch.lua and judge.lua follow it.
--
-- KEYS holds the counters, the receipts, the sender's key and the two hashes. ARGV holds the batch, its totals,
-- their links and its inheritances, packed as sender.go says. Times are in milliseconds.
--
-- A metered batch has two more keys at the end, the list of books and the sender's book, and four more
-- arguments: that book's name, its page, the start of an entry for it, and the keys that the entry is about.
-- books.go has the entry's layout.

local call, pack, read, concat = redis.call, struct.pack, struct.unpack, table.concat
local floor, min, max = math.floor, math.min, math.max
local keys, batch, totals, links, inheritances = KEYS, ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local sequence, now, generation, quotaCount, opCount, lastCounter, lastKey, idFrom, maxFields, position =
  read('<I6I6I3I3I3I3I3I2I4', batch)
local sender, books, book = keys[lastKey + 1], keys[lastKey + 4], keys[lastKey + 5]

-- A value is a field of the hash of counters or of receipts, where one command reads or writes a whole batch. It is
-- followed there by the time from which sweep.lua may remove it. A value has a key of its own instead, with a TTL,
-- if it is long, if its hash is full, or if it was found under one.
local DROP_AT, DROP_AT_SIZE, MAX_FIELD_SIZE = '<I6', 6, 256
-- Nearly every field is a counter of this size. It keeps its time in `stored`, since cutting that off would cost a copy.
local PLAIN_SIZE = 34

-- Lua passes only so many arguments to one call.
local MAX_ARGUMENTS = 4000

-- Runs HMGET with a hash, or MGET with a first key, on a stretch of names.
local function fetch(command, before, names, first, last)
  local found = call(command, before, unpack(names, first, min(last, first + MAX_ARGUMENTS - 1)))
  if last - first >= MAX_ARGUMENTS then
    local rest = fetch(command, before, names, first + MAX_ARGUMENTS, last)
    for i = command == 'MGET' and 2 or 1, #rest do found[#found + 1] = rest[i] end
  end
  return found
end

-- A hash's `writes` are the fields and values for its HSET.
local counters, receipts = {name = keys[lastKey + 2], writes = {}}, {name = keys[lastKey + 3], writes = {}}

-- A counter's field has the name of its key. A receipt's has only the id, since there may be very many.
local stored = lastCounter > 0 and fetch('HMGET', counters.name, keys, 1, lastCounter) or {}
local ids = {}
if lastKey > lastCounter then
  for key = lastCounter + 1, lastKey do ids[key - lastCounter] = keys[key]:sub(idFrom) end
  local found = fetch('HMGET', receipts.name, ids, 1, #ids)
  for i = 1, #found do stored[lastCounter + i] = found[i] end
end

local time = call('TIME')
local clock = time[1] * 1000 + floor(time[2] / 1000)
if now == 0 then now = clock end

-- unusual lists the keys whose value is not plain. hasOwnKey is nil for a field, and false for a value that is nowhere.
local unusual, notFields, ownKeys, hasOwnKey = {}, {}, {}, {}
for key = 1, lastKey do
  local value = stored[key]
  if not value then
    local nth = #notFields + 1
    notFields[nth], ownKeys[nth] = key, keys[key]
  elseif #value ~= PLAIN_SIZE then
    local lasts = #value > DROP_AT_SIZE and read(DROP_AT, value, #value - DROP_AT_SIZE + 1) > clock
    stored[key], unusual[#unusual + 1] = lasts and value:sub(1, -DROP_AT_SIZE - 1), key
  end
end
local ownValues = fetch('MGET', sender, ownKeys, 1, #ownKeys)
for nth = 1, #notFields do
  local key, value = notFields[nth], ownValues[nth + 1]
  stored[key], hasOwnKey[key], unusual[#unusual + 1] = value, value and true, key
end

-- The sender's key holds the reply to its last batch, which starts with that batch's number. A batch
-- that is sent again gets the same reply, and one that arrives after a later batch does nothing.
if ownValues[1] then
  local last = read('<I6', ownValues[1])
  if last == sequence then return ownValues[1] end
  if last > sequence then return redis.error_reply('ERR the sender has given this batch up') end
end

if book and call('ZSCORE', book, 'closed') then return redis.error_reply('CLOSED the book has been taken over') end

local unbounded = maxFields == 0 or #notFields == 0
counters.hasRoom = unbounded or call('HLEN', counters.name) < maxFields
receipts.hasRoom = unbounded or call('HLEN', receipts.name) < maxFields

-- Returns what a key held before the batch, or false.
local function storedValue(key)
  local value = stored[key]
  if not value or #value ~= PLAIN_SIZE then return value end
  if read(DROP_AT, value, PLAIN_SIZE - DROP_AT_SIZE + 1) > clock then return value:sub(1, -DROP_AT_SIZE - 1) end
  stored[key], unusual[#unusual + 1] = false, key
  return false
end

-- These hold what is to be saved, and for how long. A lifetime of 0 removes the value.
local values, lifetimes = {}, {}
-- This holds the counters that are ready to be saved as fields.
local plainFields = {}

local function saveAll()
  local writes, count = counters.writes, 0
  for key, value in next, plainFields do writes[count + 1], writes[count + 2], count = keys[key], value, count + 2 end
  local texts, dropAts = {}, {} -- Many values share a lifetime, and making a string is slow.
  for key, value in next, values do
    local lifetime, hash, field = lifetimes[key], counters, keys[key]
    if key > lastCounter then hash, field = receipts, ids[key - lastCounter] end
    local isField = hasOwnKey[key] == nil
    if lifetime > 0 and #value <= MAX_FIELD_SIZE and (isField or (hash.hasRoom and not hasOwnKey[key])) then
      dropAts[lifetime] = dropAts[lifetime] or pack(DROP_AT, clock + lifetime)
      writes, count = hash.writes, #hash.writes
      writes[count + 1], writes[count + 2] = field, value .. dropAts[lifetime]
    else
      if isField then call('HDEL', hash.name, field) end
      if lifetime > 0 then
        texts[lifetime] = texts[lifetime] or string.format('%d', lifetime)
        call('SET', keys[key], value, 'PX', texts[lifetime])
      else
        call('DEL', keys[key])
      end
    end
  end
  for _, hash in ipairs({counters, receipts}) do
    for first = 1, #hash.writes, MAX_ARGUMENTS do
      call('HSET', hash.name, unpack(hash.writes, first, min(#hash.writes, first + MAX_ARGUMENTS - 1)))
    end
  end
end
