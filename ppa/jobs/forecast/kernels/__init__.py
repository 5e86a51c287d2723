"""How long operators take on a device: timings, the models fitted to them, and their file."""
