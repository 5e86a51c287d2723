"""Loading a store on a machine that lacks its source. Start at `pipelines.py`."""
