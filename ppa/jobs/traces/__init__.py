"""PyTorch profiler traces: reading them, explaining their steps, and replaying them."""
