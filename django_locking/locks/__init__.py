"""The policy of named locks, once for every back end, sync and async."""
