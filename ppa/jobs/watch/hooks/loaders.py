"""Describing a job's data loader, and looking into its batches."""

from __future__ import annotations

import inspect
import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_TRAINING = {"backward", "step", "fit", "train", "parse_args"}
_MAX_PARTS = 1024


class LoaderInfo(NamedTuple):
    """A loader's settings, and the name of its dataset's class or of its pipeline."""

    workers: int
    pinned: bool
    batch_size: int | None
    dataset: str
    spec: str | None = None
    data: str | None = None


def torch_info(loader: Any) -> LoaderInfo:
    dataset = loader.dataset
    while type(dataset).__name__ == "Subset":
        dataset = dataset.dataset
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return LoaderInfo(loader.num_workers, bool(loader.pin_memory), size, type(dataset).__name__)


def ppa_info(loader: Any) -> LoaderInfo:
    pipeline, pinned = loader.pipeline, loader.device.type == "cuda"
    paths = pipeline.spec_path, pipeline.data_path
    return LoaderInfo(loader.workers, pinned, loader.batch_size, pipeline.name, *paths)


def count_samples(batch: Any, nominal: int | None) -> int:
    """A batch's length, or else `nominal`: tensors that disagree have samples on other axes."""
    values = batch.values() if hasattr(batch, "keys") else batch
    parts: Any = values if isinstance(values, (list, tuple, type({}.values()))) else [batch]
    lengths = [part.shape[0] for part in parts if getattr(part, "ndim", 0)]
    if not lengths or (nominal and len(set(lengths)) > 1):
        return nominal or 0
    return int(min(lengths[0], nominal or lengths[0]))


def _parts(batch: Any, depth: int) -> Iterator[Any]:
    yield batch
    if depth and not hasattr(type(batch), "ndim"):
        inner = batch if isinstance(batch, (dict, list, tuple)) else getattr(batch, "__dict__", ())
        for part in list(inner.values()) if isinstance(inner, dict) else inner:
            yield from _parts(part, depth - 1)


def batch_buffers(torch: Any, batch: Any) -> Iterator[Any]:
    """The storages and arrays that own a batch's memory on the host. Of very many, the first."""
    for part in itertools.islice(_parts(batch, 6), _MAX_PARTS):
        if isinstance(part, torch.Tensor):
            if part.is_cpu and part.layout == torch.strided:
                yield part.untyped_storage()
        elif hasattr(type(part), "ndim"):
            while hasattr(getattr(part, "base", None), "ndim"):
                part = part.base
            yield part


def find_dataset_function(dataset: str) -> str | None:
    """`FILE.py:FUNCTION`, if the script has one that seems only to make such a dataset."""
    script = sys.modules["__main__"]
    for name, value in list(vars(script).items()):
        if inspect.isfunction(value) and value.__module__ == script.__name__:
            code = value.__code__
            needs = code.co_argcount + code.co_kwonlyargcount
            needs -= len(value.__defaults__ or ()) + len(value.__kwdefaults__ or ())
            makes = dataset in code.co_names and not _TRAINING & set(code.co_names)
            if not makes or needs or name == "main":
                continue
            # Without such a guard, importing the script would start to train.
            if any("__main__" in line for line in linecache.getlines(code.co_filename)):
                return f"{os.path.abspath(code.co_filename)}:{name}"
    return None
