"""The DuckDB file in which every command saves its results. See docs/sql.md."""
