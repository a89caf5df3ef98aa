"""The parts of versioning that reach into Django's private API or write SQL."""
