"""Local files and object stores behind one interface. Start at `interface.py`."""
