"""Reading the files of a `table` source: CSV, TSV, JSON, Parquet and Arrow."""
