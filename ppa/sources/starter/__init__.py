"""Writing a first spec for a folder, as `ppa init` does."""
