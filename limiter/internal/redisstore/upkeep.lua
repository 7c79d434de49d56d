-- Looks after a partition's mark and its books of metered use, as store.Shared says. ARGV[1] names the
-- function to run, and the rest are its arguments. Each is safe to repeat, and returns a list of texts.
--
-- The mark holds the partition's damage, its latest incident, how often it has been inspected, and the
-- run of the server that last did so. A book is a sorted set of entries, scored by their page, to which
-- counters.lua adds. A closed book also has the member 'closed', after all its pages. The list of books
-- is a sorted set of those that have entries, scored by their owner's last sign of life.

local call, mark, books, book = redis.call, KEYS[1], KEYS[2], KEYS[3]
-- Redis has one thread, so a call removes or returns only so many entries.
local MAX_REMOVED, MAX_READ = 2000, 64
-- An owner that was frozen for longer than this would write in its book again.
local CLOSED_LIFETIME = 30 * 24 * 60 * 60 * 1000

local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function readMark()
  return string.match(call('MGET', mark)[1] or '', '^(%l+) (%w+) (%d+) (%w*)$')
end

local functions = {}

-- Data that another run of the server wrote came from a file or a primary, and may lack its last writes.
-- Where a provider hides the run, a rollback still shows as fewer looks than the caller has seen.
function functions.inspect(seenIncident, seenLooks, newIncident)
  local info = redis.pcall('INFO', 'server')
  local run = type(info) == 'string' and string.match(info, 'run_id:(%w+)') or ''
  local damage, incident, looks, itsRun = readMark()
  seenLooks = tonumber(seenLooks) or 0
  if not damage then
    damage, incident, looks = 'emptied', newIncident, 0
  elseif itsRun ~= run or (incident == seenIncident and tonumber(looks) < seenLooks) then
    damage, incident = 'rolledback', newIncident
  end
  looks = string.format('%d', looks + 1)
  call('SET', mark, table.concat({damage, incident, looks, run}, ' '))
  return {damage, incident, looks}
end

function functions.markWhole(mendedIncident)
  local _, incident, looks, run = readMark()
  if incident == mendedIncident then call('SET', mark, table.concat({'whole', incident, looks, run}, ' ')) end
  return {}
end

-- Returns something if there is more to remove.
function functions.forget(name, through)
  local count = call('ZCOUNT', book, 0, through)
  if count > 0 then call('ZREMRANGEBYRANK', book, 0, math.min(count, MAX_REMOVED) - 1) end
  if count > MAX_REMOVED then return {'more'} end
  if call('ZCOUNT', book, 0, '(+inf') == 0 then
    call('ZREM', books, name)
    call('PEXPIRE', book, CLOSED_LIFETIME)
  elseif not call('ZSCORE', book, 'closed') then
    call('ZADD', books, now(), name)
  end
  return {}
end

function functions.abandoned(after)
  return call('ZRANGE', books, 0, now() - after, 'BYSCORE', 'LIMIT', 0, MAX_READ)
end

function functions.close()
  call('ZADD', book, '+inf', 'closed')
  return {}
end

function functions.read(first)
  local entries = call('ZRANGE', book, first, first + MAX_READ - 1)
  if entries[#entries] == 'closed' then entries[#entries] = nil end
  return entries
end

return functions[ARGV[1]](unpack(ARGV, 2))
