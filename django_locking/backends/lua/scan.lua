return {clock(), redis.call('HSCAN', locks, ARGV[1], 'COUNT', ARGV[2])}
