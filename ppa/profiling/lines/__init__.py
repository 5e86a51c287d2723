"""Timing the lines of a torch dataset's own code, and finding a change that lets it split."""
