"""Readers, which get samples' bytes from the source, from shards or from memory."""
