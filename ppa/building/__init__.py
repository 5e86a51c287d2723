"""Building stores, and keeping them true to their sources. Start at `build.py`."""
