"""`from_torch` for an `IterableDataset`, which is read in one pass into a store.

`convert.py` is the entry. `division.py` takes a stream apart into raw samples, steps on single
samples (`steps.py`) and batching, with `webdataset.py` and `huggingface.py` for those libraries.
`observe.py` runs the steps on a few samples, `assemble.py` makes the pipeline from what that
showed, and `search.py` compares it with the stream. `reader.py` is the pipeline's source.
"""
