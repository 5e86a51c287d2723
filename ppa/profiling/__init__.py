"""Profiling: which trials to run, and running them. See docs/method.md."""
