"""Takes any stream, or a DataLoader of one, apart into raw samples, steps and batching."""

import contextlib
from dataclasses import replace
from typing import Any

from torch.utils import data

from ppa.pytorch.from_torch.streams import huggingface, unsharded, webdataset
from ppa.pytorch.from_torch.streams.steps import Batching, DividedStream


def _whole(stream: Any) -> Any:
    """A copy of a stream without a library's sharding, and without its epoch."""
    if huggingface.is_dataset(stream):
        return huggingface.for_one_rank(stream)
    if webdataset.is_pipeline(stream):
        return webdataset.with_any_seed(stream, _whole)
    is_stream = isinstance(stream, data.IterableDataset)
    return unsharded.in_first_epoch(stream, _whole) if is_stream else stream


def _own_stream(stream: Any) -> DividedStream:
    whole, length = _whole(stream), None
    with contextlib.suppress(Exception):  # many define a `__len__` that raises
        length = len(whole)
    return DividedStream(whole, (), whole, seeded=whole, is_opaque=True, length=length)


def divisions(given: Any) -> list[DividedStream]:
    """The ways to divide a stream, finest first. Nothing is read."""
    stream = given.dataset if isinstance(given, data.DataLoader) else given
    if webdataset.is_pipeline(stream):
        return webdataset.divisions(given, _whole)
    is_known = huggingface.is_dataset(stream)
    found = huggingface.divisions(stream) if is_known else [_own_stream(stream)]
    if given is stream:
        return found
    only_stacks = given.collate_fn is data.default_collate
    batching = Batching(given.batch_size, given.drop_last, given.collate_fn, only_stacks)
    return [replace(it, batching=batching) for it in found]
