"""Profiling: which trials to run, and running them. See docs/reference/method.md."""
