"""The store format: shards, an index and a manifest. See docs/reference/store-format.md."""
