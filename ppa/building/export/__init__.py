"""`ppa build --format`: writing a split as WebDataset tars or Parquet, for other loaders."""
