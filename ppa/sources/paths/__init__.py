"""Finding the files that a source's path names."""
