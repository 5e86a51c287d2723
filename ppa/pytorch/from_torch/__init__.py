"""`from_torch`: converts a torch dataset or DataLoader to a pipeline that gives the same items.

`convert.py` is the entry. In a worker (`isolation.py`), `search.py` reads a few items (`probe.py`)
and tries ways to split the dataset into a source and stages (`candidates.py`, `layout.py`), until
one gives what the dataset gives (`comparison.py`).

- `calls/` finds the transforms of a dataset that hides them, and makes a stage of the code after.
- `deferred_decoding.py` and `encoded_items.py` leave the images that a dataset opens as files.
- `views.py` and `mixing.py` see into a transform that makes several views, and a collate function
  that mixes a batch.
- `targets.py` and the files named after it swap transforms that also take masks or boxes.
- `streams/` does all this for an `IterableDataset`.
- `libraries/` has what is known about each library's classes.
"""
