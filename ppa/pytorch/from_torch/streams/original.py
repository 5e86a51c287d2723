"""A stream in torch's DataLoader, as its user would run it, for a profile's `original` row."""

import functools
from collections.abc import Callable, Generator, Mapping
from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pipeline.pipeline import TorchOrigin
from ppa.pytorch.from_torch.streams import webdataset


def _start_worker(first: Callable[[int], None], then: Any, number: int) -> None:
    first(number)
    if then:
        then(number)


def _samples_in(batch: Any, otherwise: int) -> int:
    """The length of a batch's first array."""
    values = [batch]
    for value in values:
        if getattr(value, "ndim", 0):
            return len(value)
        if isinstance(value, Mapping | tuple | list):
            values += value.values() if isinstance(value, Mapping) else value
    return otherwise


def _counted(collate: Callable[[Any], Any], samples: list[Any]) -> tuple[int, Any]:
    return len(samples), collate(samples)


def batch_sizes(
    origin: TorchOrigin, batch_size: int, options: dict[str, Any]
) -> Generator[int, None, None]:
    """Load the stream epoch after epoch, and yield how many samples each batch has.

    `options` are the DataLoader's. `batch_size` is used unless the stream makes its own batches.
    """
    given, own = origin.dataset.given, origin.loader and origin.loader.batch_size
    theirs = webdataset.loader_in(given)
    stream = given if theirs is None else theirs.dataset
    options = options | {"num_workers": min(options["num_workers"], origin.dataset.shards or 2**31)}
    then = theirs.worker_init_fn if theirs is not None else None
    options["worker_init_fn"] = functools.partial(_start_worker, options["worker_init_fn"], then)
    counts = origin.loader is None or (theirs is given and given.batch_size is not None)
    if counts:
        collate = data.default_collate if theirs is None else theirs.collate_fn
        options |= {"batch_size": batch_size, "collate_fn": functools.partial(_counted, collate)}
    else:
        options["batch_size"] = None if theirs is None else theirs.batch_size
        options["collate_fn"] = None if theirs is None else theirs.collate_fn
    while True:  # new workers, for a stream that the last ones have used up
        loader = data.DataLoader(stream, persistent_workers=True, **options)
        batches, epochs = webdataset.with_loader(given, loader), 0
        try:
            while True:
                size = None
                for batch in batches:
                    yield (size := batch[0] if counts else _samples_in(batch, own) if own else 1)
                if size is None:
                    break
                epochs += 1
        finally:
            getattr(loader._iterator, "_shutdown_workers", lambda: None)()
        if not epochs:
            raise InputError("the stream gives no batch.")
