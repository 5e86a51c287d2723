"""The store format: Arrow IPC shards, an index and a manifest. See docs/stores.md."""
