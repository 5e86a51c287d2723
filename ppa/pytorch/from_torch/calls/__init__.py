"""Finds the transforms that a dataset calls, wherever it holds them, and the code after them.

`call_watch.py` sees which callables get an image, and `object_paths.py` where the dataset holds
them. `call_recorder.py` reads items with stand-ins in those places, from which `rerouting.py` makes
a plain dataset with one transform (`call_graph.py`). If more is done to the results,
`suspension.py` stops `__getitem__` at the call, `continuation.py` compiles the rest of it, and
`finishing.py` runs that as the last stage. `attribute_use.py` finds code that can't be parted so.
"""
