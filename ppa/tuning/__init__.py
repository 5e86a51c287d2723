"""`ppa.tune`: from a DataLoader to the fastest loader that can stand in for it.

`tune.py` is the entry. It has the ranks wait for each other (`ranks.py`) while each gets its loader
from `tuner.py`, which looks the dataset up (`identity.py`) among earlier decisions
(`decisions.py`). Failing that it profiles (`choice.py`), builds (`stores.py`), and times the result
against the original (`timing.py`). What it returns is in `tuned_loader.py`.
"""
