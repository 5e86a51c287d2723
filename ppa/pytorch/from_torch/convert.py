"""From a dataset, or a DataLoader, to a pipeline that gives the same items."""

from dataclasses import replace
from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.from_torch.isolation import find_layout
from ppa.pytorch.from_torch.layout import make_pipeline
from ppa.pytorch.from_torch.search import FromTorchOptions
from ppa.pytorch.from_torch.worker_init import WorkerInit
from ppa.pytorch.samplers import current_dataset, sampled_dataset


def _own_collate(loader: Any) -> Any:
    usual = loader is None or loader.collate_fn in (data.default_collate, data.default_convert)
    return None if usual else loader.collate_fn


def _check_loader(loader: Any) -> None:
    owner = type(loader).__iter__.__module__.partition(".")[0]
    if owner not in ("torch", "torchdata", "ppa"):
        raise InputError(
            f"{type(loader).__name__} has an __iter__ of its own, and ppa can't know what that "
            "does to the batches. Give from_torch a plain DataLoader, or the dataset."
        )


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, data.IterableDataset) or not all(
        hasattr(dataset, method) for method in ("__len__", "__getitem__")
    ):
        raise InputError(
            f"from_torch takes a map-style dataset, with __len__ and __getitem__, and not a "
            f"{type(dataset).__name__}: ppa reads samples in any order."
        )
    if not len(dataset):
        raise InputError("the dataset is empty. Check its path.")


def from_torch(given: Any, swap: bool, split: bool, name: str | None) -> Pipeline:
    loader = given if isinstance(given, data.DataLoader) else None
    dataset, collate, worker_init = given, _own_collate(loader), None
    if loader is not None:
        _check_loader(loader)
        dataset = sampled_dataset(loader)
        worker_init = loader.worker_init_fn and WorkerInit(loader.worker_init_fn, loader.dataset)
    _check_dataset(dataset)
    one_process = loader is None or loader.num_workers == 0
    choices = FromTorchOptions(swap, split, loader is not None, collate, one_process)
    layout = find_layout(dataset, choices, worker_init)
    pipeline = make_pipeline(dataset, layout, name or type(dataset).__name__)
    assert pipeline.origin is not None
    origin = replace(
        pipeline.origin,
        swap=swap,
        split=split,
        loader=loader,
        collate=pipeline.origin.collate if collate is None else collate,
        worker_init=worker_init,
        state=DependencyScan(dataset).digests,
    )
    return pipeline.made_from(origin=origin)


def reconvert_if_changed(pipeline: Pipeline) -> Pipeline:
    """The pipeline itself, or a new one if its dataset has changed since `from_torch` read it."""
    if (origin := pipeline.origin) is None:
        return pipeline
    dataset = current_dataset(origin)
    collate = None if origin.collate is data.default_collate else origin.collate
    if _own_collate(origin.loader) is collate and DependencyScan(dataset).digests == origin.state:
        return pipeline
    return reconvert(pipeline, origin.split)


def reconvert(pipeline: Pipeline, split: bool) -> Pipeline:
    """A new pipeline of the same dataset or DataLoader."""
    origin = pipeline.origin
    assert origin is not None
    given = origin.dataset if origin.loader is None else origin.loader
    return from_torch(given, origin.swap, split, pipeline.name).made_from(pipeline.spec_path)
