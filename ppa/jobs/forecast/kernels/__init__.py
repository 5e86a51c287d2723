"""Kernel times on a device: measuring or reading them, fitting models, and the device profile."""
