-- Looks at a stretch of the hash KEYS[1], and removes the fields whose time has come. values.lua describes them.
-- ARGV is where to go on from, and about how many to look at. The reply is where to go on from next, how many
-- it looked at and how many it removed.

local call, hash = redis.call, KEYS[1]
local time = call('TIME')
local clock = time[1] * 1000 + math.floor(time[2] / 1000)

local scan = call('HSCAN', hash, ARGV[1], 'COUNT', ARGV[2])
local found, due = scan[2], {}
for i = 2, #found, 2 do
  if #found[i] < 6 or struct.unpack('<I6', found[i], #found[i] - 5) <= clock then due[#due + 1] = found[i - 1] end
end
for first = 1, #due, 4000 do call('HDEL', hash, unpack(due, first, math.min(#due, first + 3999))) end

-- The end of this text reads as a time that never comes. A full Redis refuses it, which must not stop the sweep.
if scan[1] == '0' and #found > 0 then
  redis.pcall('HSET', hash, '_', 'Redis keeps a small hash as a list, which is slow to search, unless it has a long value like this.')
end
return {scan[1], string.format('%d', #found / 2), string.format('%d', #due)}
