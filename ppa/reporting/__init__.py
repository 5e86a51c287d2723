"""Showing results in the terminal and, in `page/`, as HTML."""
