"""Reads the settings of a DataLoader, also of one that a library has subclassed or wrapped."""

from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pytorch.from_torch.libraries import monai, timm_loader
from ppa.pytorch.from_torch.libraries.timm import class_name
from ppa.pytorch.from_torch.libraries.timm_loader import Prefetcher, as_plain_loader
from ppa.pytorch.from_torch.libraries.torch import WorkerInit


def unwrap_loader(given: Any) -> tuple[Any, Prefetcher | None]:
    """The DataLoader, or None for a dataset; and timm's prefetcher, if that is around it."""
    prefetcher = Prefetcher(given) if class_name(given) == "PrefetchLoader" else None
    loader = given.loader if prefetcher else given
    if prefetcher and isinstance(loader.dataset, data.IterableDataset):
        raise InputError(
            "timm's PrefetchLoader is taken only around a map-style dataset. For this stream, pass "
            "use_prefetcher=False to create_loader."
        )
    if class_name(getattr(loader, "dataset", None)) == "ScheduledTransformDataset":
        raise InputError(
            "with input_size_choices, timm's sampler picks a transform for each batch, and a "
            "pipeline has only one. Make a loader for each size."
        )
    if class_name(loader) == "MultiEpochsDataLoader" or monai.only_buffers(loader):
        loader = as_plain_loader(loader)
    return (loader, prefetcher) if isinstance(loader, data.DataLoader) else (None, None)


def own_collate(loader: Any, dataset: Any) -> Any:
    """The collate function, unless it is torch's."""
    if loader is None:
        while type(dataset) in (data.Subset, data.ConcatDataset):
            dataset = dataset.dataset if type(dataset) is data.Subset else dataset.datasets[0]
        return monai.usual_collate(dataset)
    is_usual = loader.collate_fn in (data.default_collate, data.default_convert)
    return None if is_usual else loader.collate_fn


def worker_init_of(loader: Any) -> WorkerInit | None:
    """Its `worker_init_fn`, unless that only seeds generators, which ppa does for each sample."""
    function = getattr(loader, "worker_init_fn", None)
    if function is None or monai.only_seeds(function) or timm_loader.only_seeds(function):
        return None
    return WorkerInit(function, loader.dataset)
