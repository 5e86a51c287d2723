"""Checks that the ranks which share out a stored stream all have the same samples.

A stream may have taken its rank's share already: by an attribute, a list of files or a library's
call. Nothing shows that within one process, so the ranks compare what they have.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator

import torch.distributed as dist

from ppa.errors import InputError
from ppa.pytorch.opened_pipeline import OpenedPipeline

OTHER_STREAMS = (
    "the ranks have different streams, and each may hold only its share, which ppa would shard "
    "again: give every rank the whole stream, with one seed."
)

_checks = defaultdict[tuple[str, int], Iterator[int]](itertools.count)


def refuse_other_streams(opened: OpenedPipeline) -> None:
    """Raise if a rank that came earlier had other samples. No rank waits for another.

    Loaders are paired by their pipeline's name, their rank, and how many such have been checked.
    """
    streams = [it.manifest.stream for it in opened.sample_index.stores]
    if all(it is None for it in streams) or not (dist.is_available() and dist.is_initialized()):
        return
    epochs, name = opened.epochs, opened.pipeline.name
    if epochs.ranks.world_size == 1:
        return
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"ppa.Loader/{restarts}/{name}/{next(_checks[name, epochs.ranks.rank])}"
    own = f"{streams} {epochs.digest(epochs.shuffle)}"
    store = dist.distributed_c10d._get_default_store()
    if store.compare_set(key, "", own).decode() != own:
        raise InputError(f"{OTHER_STREAMS} For a store of one rank's share, pass world_size=1.")
