"""Finding the files that a source's path stands for: folders, globs and held-out data."""
