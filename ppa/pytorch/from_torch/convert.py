"""Converts a dataset or DataLoader to a pipeline, and converts it again once it has changed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils import data

from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.stream_source import StreamSource
from ppa.pytorch.from_torch.isolation import find_layout
from ppa.pytorch.from_torch.layout import make_pipeline
from ppa.pytorch.from_torch.libraries import monai, timm, timm_loader
from ppa.pytorch.from_torch.libraries.loaders import own_collate, unwrap_loader, worker_init_of
from ppa.pytorch.from_torch.libraries.torch import check_dataset, check_loader, innermost
from ppa.pytorch.from_torch.prefetching import prefetcher_stages
from ppa.pytorch.from_torch.search import FromTorchOptions
from ppa.pytorch.from_torch.stand_ins import with_stand_ins, with_verified_stand_ins
from ppa.pytorch.from_torch.streams import convert as streams
from ppa.pytorch.samplers import current_dataset, sampled_dataset
from ppa.pytorch.without_source.record import record_of

MakePipeline = Callable[[Any, FromTorchOptions, str], Pipeline]
"""Makes a dataset's pipeline: by reading its items, or from the `record` that it has of them."""


def _state(origin: TorchOrigin) -> dict[str, str]:
    """Digests of all that the pipeline was made from. A collate function that runs is not."""
    dataset = with_stand_ins(current_dataset(origin))  # which leave out any cache
    mixing = origin.loader.collate_fn if origin.batch_container or origin.prefetcher else None
    prefetching = origin.prefetcher and origin.prefetcher.on_cpu(None)
    return DependencyScan((dataset, mixing, prefetching)).digests


def _by_reading_items(dataset: Any, options: FromTorchOptions, name: str) -> Pipeline:
    return make_pipeline(dataset, find_layout(dataset, options), name)


def _pipeline_of(
    dataset: Any, options: FromTorchOptions, name: str, make: MakePipeline
) -> Pipeline:
    """The pipeline of a dataset, with the collate function that is left to run."""
    with monai.keeping_generators():
        pipeline = make(dataset, options, name)
    assert pipeline.origin is not None
    if options.collate is None or pipeline.origin.batch_container is not None:
        return pipeline
    return replace(pipeline, origin=replace(pipeline.origin, collate=options.collate))


def _with_prefetcher(
    dataset: Any,
    prefetcher: timm_loader.Prefetcher,
    options: FromTorchOptions,
    name: str,
    make: MakePipeline,
) -> Pipeline:
    """The same for timm's `PrefetchLoader`: as stages, or else run after the collate function."""
    record = getattr(make, "record", None)
    may_swap = options.swap and options.split and not (record and record.collate)
    if may_swap and (stages := prefetcher_stages(prefetcher, dataset, compares=record is None)):
        pipeline = _pipeline_of(stages.dataset, replace(options, collate=None), name, make)
        if record or (pipeline.origin and pipeline.origin.collate is None):
            return stages.added_to(pipeline)
    collate = options.collate or data.default_collate
    collate = timm_loader.PrefetchingCollate(collate, prefetcher.on_cpu(None))
    return _pipeline_of(dataset, replace(options, collate=collate, swaps_collate=False), name, make)


def from_torch(
    given: Any,
    swap: bool,
    split: bool,
    name: str | None,
    basic_swaps: bool = False,
    make: MakePipeline = _by_reading_items,
    count: int | None = None,
) -> Pipeline:
    """The pipeline for a dataset or DataLoader. Without `split`, the dataset runs whole."""
    if streams.is_stream(given):
        return streams.from_stream(given, swap, split, name, count)
    if count is not None:
        raise InputError("count is for an IterableDataset. For a part of this one, use a Subset.")
    loader, prefetcher = unwrap_loader(given)
    dataset = given
    if loader is not None:
        check_loader(loader)
        dataset = sampled_dataset(loader)
    check_dataset(dataset)
    for part in innermost(dataset):
        monai.refuse_draws_in_step(part, monai.only_seeds(getattr(loader, "worker_init_fn", None)))
    options = FromTorchOptions(
        swap,
        split,
        is_loader=loader is not None,
        collate=own_collate(loader, dataset),
        worker_init=worker_init_of(loader),
        one_process=loader is None or loader.num_workers == 0,
        basic_swaps=basic_swaps,
        swaps_collate=swap and loader is not None and loader.batch_sampler is not None,
        batch_size=getattr(loader, "batch_size", None),
    )
    plain = dataset
    if split and not basic_swaps:
        is_read = make is _by_reading_items
        plain = (
            with_verified_stand_ins(dataset, options.worker_init)
            if is_read
            else with_stand_ins(dataset)
        )
    name = name or type(dataset).__name__
    if prefetcher:
        pipeline = _with_prefetcher(plain, prefetcher, options, name, make)
    else:
        pipeline = _pipeline_of(plain, options, name, make)
    assert pipeline.origin is not None
    pairs = zip(innermost(dataset), innermost(plain), strict=True)
    replaced = [real for real, used in pairs if real is not used]
    origin = replace(
        pipeline.origin,
        dataset=dataset,
        summary=(pipeline.origin.summary + monai.note_on_caches(replaced)).strip(),
        swap=swap,
        split=split,
        loader=loader,
        prefetcher=prefetcher,
        skips_bad_files=any(map(timm.class_name, replaced)),
        with_basic_swaps=_with_basic_swaps,
        worker_init=options.worker_init,
        make=make,
        record=record_of,
    )
    return replace(pipeline, origin=replace(origin, state=_state(origin)))


def reconvert_if_changed(pipeline: Pipeline) -> Pipeline:
    """The pipeline itself, or a new one if its dataset has changed since `from_torch` read it."""
    if isinstance(pipeline.source, StreamSource):
        return streams.reconvert_if_changed(pipeline)
    if (origin := pipeline.origin) is None or origin.make is None:
        return pipeline
    collate = None if origin.collate is data.default_collate else origin.collate
    is_in_state = origin.batch_container or origin.prefetcher
    has_same_collate = is_in_state or own_collate(origin.loader, origin.dataset) is collate
    if has_same_collate and _state(origin) == origin.state:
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
    given = origin.prefetcher.timm_loader if origin.prefetcher else given
    converted = from_torch(given, origin.swap, split, pipeline.name, basic_swaps, origin.make)
    return replace(converted, spec_path=pipeline.spec_path)
