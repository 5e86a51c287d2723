"""`from_torch`: converts a torch dataset or DataLoader to a pipeline that gives the same items.

`convert.py` is the entry. In a worker (`isolation.py`), `search.py` reads a few items (`probe.py`)
and tries ways to split the dataset into a source and stages (`layout.py`), until one gives what the
dataset gives (`comparison.py`). `views.py` and `mixing.py` see into a transform that makes
several views, and a collate function that mixes a batch. `targets.py` and the files named
after it swap transforms that also take masks, boxes or keypoints. `libraries/` has what is known
about each library's classes.
"""
