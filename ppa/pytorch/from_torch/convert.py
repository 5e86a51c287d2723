"""Converts a dataset or DataLoader to a pipeline, and converts it again once it has changed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.stream_source import StreamSource
from ppa.pytorch.from_torch.isolation import find_layout
from ppa.pytorch.from_torch.layout import make_pipeline
from ppa.pytorch.from_torch.libraries.torch import WorkerInit, check_dataset, check_loader
from ppa.pytorch.from_torch.search import FromTorchOptions
from ppa.pytorch.from_torch.streams import convert as streams
from ppa.pytorch.samplers import current_dataset, sampled_dataset
from ppa.pytorch.without_source.record import record_of


def _own_collate(loader: Any) -> Any:
    usual = loader is None or loader.collate_fn in (data.default_collate, data.default_convert)
    return None if usual else loader.collate_fn


def _state(dataset: Any, mixing_collate: Any) -> dict[str, str]:
    """Digests of all that the pipeline was made from. A collate function that runs is not."""
    return DependencyScan(dataset if mixing_collate is None else (dataset, mixing_collate)).digests


def _by_reading_items(dataset: Any, options: FromTorchOptions, name: str) -> Pipeline:
    return make_pipeline(dataset, find_layout(dataset, options), name)


def from_torch(
    given: Any,
    swap: bool,
    split: bool,
    name: str | None,
    basic_swaps: bool = False,
    make: Callable[[Any, FromTorchOptions, str], Pipeline] = _by_reading_items,
    count: int | None = None,
) -> Pipeline:
    """The pipeline for a dataset or DataLoader. Without `split`, the dataset runs whole."""
    if streams.is_stream(given):
        return streams.from_stream(given, swap, split, name, count)
    if count is not None:
        raise InputError("count is for an IterableDataset. For a part of this one, use a Subset.")
    loader = given if isinstance(given, data.DataLoader) else None
    dataset, collate, worker_init = given, _own_collate(loader), None
    if loader is not None:
        check_loader(loader)
        dataset = sampled_dataset(loader)
        worker_init = loader.worker_init_fn and WorkerInit(loader.worker_init_fn, loader.dataset)
    check_dataset(dataset)
    one_process = loader is None or loader.num_workers == 0
    options = FromTorchOptions(
        swap,
        split,
        loader is not None,
        collate,
        worker_init,
        one_process,
        basic_swaps,
        swaps_collate=swap and loader is not None and loader.batch_sampler is not None,
        batch_size=getattr(loader, "batch_size", None),
    )
    pipeline = make(dataset, options, name or type(dataset).__name__)
    assert pipeline.origin is not None
    mixes = pipeline.origin.batch_container is not None
    origin = replace(
        pipeline.origin,
        swap=swap,
        split=split,
        loader=loader,
        collate=pipeline.origin.collate if collate is None or mixes else collate,
        with_basic_swaps=_with_basic_swaps,
        worker_init=worker_init,
        make=make,
        record=record_of,
        state=_state(dataset, collate if mixes else None),
    )
    return replace(pipeline, origin=origin)


def reconvert_if_changed(pipeline: Pipeline) -> Pipeline:
    """The pipeline itself, or a new one if its dataset has changed since `from_torch` read it."""
    if isinstance(pipeline.source, StreamSource):
        return streams.reconvert_if_changed(pipeline)
    if (origin := pipeline.origin) is None or origin.make is None:
        return pipeline
    dataset = current_dataset(origin)
    collate = None if origin.collate is data.default_collate else origin.collate
    now, mixes = _own_collate(origin.loader), origin.batch_container is not None
    if (mixes or now is collate) and _state(dataset, now if mixes else None) == origin.state:
        return pipeline
    return reconvert(pipeline, origin.split)


def _with_basic_swaps(pipeline: Pipeline) -> Pipeline:
    assert pipeline.origin is not None
    return reconvert(pipeline, pipeline.origin.split, basic_swaps=True)


def reconvert(pipeline: Pipeline, split: bool, basic_swaps: bool = False) -> Pipeline:
    """A new pipeline of the same dataset or DataLoader."""
    origin = pipeline.origin
    assert origin is not None
    given = origin.dataset if origin.loader is None else origin.loader
    converted = from_torch(given, origin.swap, split, pipeline.name, basic_swaps, origin.make)
    return replace(converted, spec_path=pipeline.spec_path)
