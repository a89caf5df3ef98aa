"""`make demo` and `make serve`. Nothing here is meant to be copied."""
