local name, since, shared = unpack(ARGV)
local ahead = 0
if since then
  -- Only the front of the queue is looked at closely, so that a long one costs no more.
  local queue, before, looked = queue_of(name), '(' .. since, 0
  while looked < 8 do
    local token = redis.call('ZRANGEBYSCORE', queue, 0, before, 'LIMIT', looked, 1)[1]
    if not token then
      break
    end
    local flag = redis.call('GETRANGE', ticket_of(token), 0, 0)
    if flag == '' then
      redis.call('ZREM', queue, token)
    elseif shared == '0' then
      break
    else
      looked = looked + 1
      ahead = ahead - flag
    end
  end
  ahead = ahead + redis.call('ZCOUNT', queue, 0, before)
end
return string.format('%d %d ', clock(), ahead) .. (redis.call('HGET', locks, name) or '')
