return string.format('%d ', clock()) .. (redis.call('HGET', locks, ARGV[1]) or '')
