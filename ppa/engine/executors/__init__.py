"""Executors, which spread an engine's tasks over threads or processes."""
