local name = ARGV[1]
local record = redis.call('HGET', locks, name) or ''
local _, last, revision, start, crowd_expires, token =
  string.find(record, '^(%d+) (%d+ %d+) %d+ (%d+) (%x*)')
if token ~= ARGV[2] then
  return 0
end
-- Deleting first lets the rest of the script write on a server that is out of memory.
redis.call('HDEL', locks, name)
if crowd_expires ~= '0' then
  redis.call('HSET', locks, name,
    string.format('%d %s 0 %s ', revision + 1, start, crowd_expires) .. string.sub(record, last + 1))
end
wake_first(name)
return 1
