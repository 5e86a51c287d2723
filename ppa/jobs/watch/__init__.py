"""Watching a training job: its hooks, its records, and the rules that diagnose it."""
