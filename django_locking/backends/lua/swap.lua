-- ARGV: the name, how the old record starts, the new record, its fence.
local name, expected, new, fence = unpack(ARGV)
local record, highest = unpack(redis.call('HMGET', locks, name, ''))
if not record or string.sub(record, 1, #expected) ~= expected then
  return 0
end
-- Deleting first lets the rest of the script write on a server that is out of memory.
redis.call('HDEL', locks, name)
if new ~= '' then
  redis.call('HSET', locks, name, new)
end
if tonumber(fence) > tonumber(highest or 0) then
  redis.call('HSET', locks, '', fence)
end
wake_first(name)
return 1
