"""The fault harness: `make torture`. See docs/testing-the-project.md."""
