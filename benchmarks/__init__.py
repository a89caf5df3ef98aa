"""`make bench`: this library beside its peers. See docs/performance.md."""
