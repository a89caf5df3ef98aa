-- Goes before each script. KEYS[1] is a hash with no expiry, so volatile-* eviction spares it.
-- A field per name holds "revision fence since expires crowd_expires token\nterms\ncrowd".
-- The field '' holds the highest fence granted. Times need '%d': tostring() keeps 14 digits.
local locks = KEYS[1]

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

local function is_live(record, now)
  local expires, crowd_expires = string.match(record, '^%d+ %d+ %d+ (%d+) (%d+)')
  return tonumber(expires) > now or tonumber(crowd_expires) > now
end

local function wake(token)
  -- Protected, because a full server must still free locks; the waiter looks again by itself.
  redis.pcall('RPUSH', locks .. ':wake:' .. token, 1)
  redis.call('PEXPIRE', locks .. ':wake:' .. token, 3000)
end

