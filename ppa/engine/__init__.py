"""The engine: it compiles a pipeline to a plan, and runs that to make NumPy batches."""
