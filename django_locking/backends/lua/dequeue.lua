dequeue(ARGV[1], ARGV[2])
wake_first(ARGV[1])
