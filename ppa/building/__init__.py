"""Making stores, and keeping them whole."""
