"""The DuckDB file in which every command saves its results. See docs/reference/sql.md."""
