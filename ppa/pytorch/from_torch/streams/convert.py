"""Converts a stream, or a DataLoader of one, to a pipeline."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import InputError, require_int
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.from_torch.libraries.torch import check_loader
from ppa.pytorch.from_torch.streams.assemble import StreamAssembly
from ppa.pytorch.from_torch.streams.division import divisions
from ppa.pytorch.from_torch.streams.reader import WorkerSetup
from ppa.pytorch.from_torch.streams.search import (
    FromStreamOptions,
    StreamLayout,
    StreamSearch,
    make_pipeline,
)
from ppa.pytorch.from_torch.streams.steps import DividedStream
from ppa.pytorch.from_torch.streams.webdataset import loader_in
from ppa.pytorch.stored_stream import StoredStream, with_stored_length
from ppa.pytorch.without_source.record import record_of


def is_stream(given: Any) -> bool:
    inner = given.dataset if isinstance(given, data.DataLoader) else given
    return isinstance(inner, data.IterableDataset)


@dataclass(frozen=True)
class _Converted:
    """A DataLoader's function for single samples, under another name than torch's own."""

    convert: Callable[[Any], Any]

    def __call__(self, item: Any) -> Any:
        return self.convert(item)


def _state(division: DividedStream) -> dict[str, str]:
    return DependencyScan((division.raw, division.steps, division.batching)).digests


def _record(pipeline: Pipeline, samples: int) -> dict[str, Any] | None:
    """What a store keeps, to be loaded without the stream if no online stage needs its code."""
    stored = with_stored_length(pipeline, samples)
    assert stored.origin is not None
    convert = getattr(stored.origin.loader, "collate_fn", None)
    if convert == _Converted(data.default_convert):  # which a DataLoader has by default
        stored = replace(stored, origin=replace(stored.origin, collate=data.default_collate))
    return record_of(stored, samples)


def _summary(layout: StreamLayout, made: StreamAssembly, division: DividedStream) -> str:
    sentences = list(layout.rejections)
    if not made.stages:
        sentences.append("The stream runs whole, as the source.")
    if made.swapped:
        swapped = ", ".join(dict.fromkeys(made.swapped))
        sentences.append(f"Swapped for ppa's ops: {swapped} (swap=False keeps them).")
    if made.kept:
        sentences.append(f"Run as they are: {', '.join(made.kept)}.")
    if not layout.head:
        sentences.append("Its passes differ, so a build checks that only their order does.")
    elif division.batching and not division.shuffles:
        sentences.append("It does not shuffle, so ppa.Loader keeps its order unless shuffle=True.")
    return " ".join(sentences)


def from_stream(given: Any, swap: bool, split: bool, name: str | None, count: Any) -> Pipeline:
    """The pipeline for a stream. It takes no more than `count` samples, if that is given."""
    count = None if count is None else require_int("count", count)
    if (loader := loader_in(given)) is not None:
        check_loader(loader)
    found, workers = divisions(given), 0 if loader is None else loader.num_workers
    if found[0].endless and count is None:
        raise InputError(
            f"the stream repeats its samples, by {found[0].endless}, and a store holds a number of "
            "them. Pass that to ppa.from_torch as count=N, or leave the repeating out to store "
            "each sample once."
        )
    setup = WorkerSetup(workers > 0, loader.worker_init_fn if workers else None)
    options = FromStreamOptions(swap, split, count, setup, workers)
    layout = run_in_subprocess(lambda: StreamSearch(found, options).best())
    pipeline, made = make_pipeline(found, layout, options)
    division, batching = found[0], found[0].batching
    dataset = StoredStream(given, count, division.shards)
    stand_in, collate = None, batching.collate if batching else data.default_collate
    if batching:
        own = batching.collate if batching.size else _Converted(batching.collate)
        shuffles = division.shuffles or not layout.head
        stand_in = dataset.loader(batching.size, shuffles, batching.drop_last, own, workers)
        collate = collate if batching.size else list
    assert pipeline.origin is not None
    origin = replace(
        pipeline.origin,
        dataset=dataset,
        summary=_summary(layout, made, division),
        swap=swap,
        split=split,
        loader=stand_in,
        collate=None if layout.batch_kind else collate,
        batch_container=tuple if layout.batch_kind is tuple else None,
        state=_state(division),
        record=_record,
    )
    stream = given if loader is None else loader.dataset
    return replace(pipeline, name=name or type(stream).__name__, origin=origin)


def reconvert_if_changed(pipeline: Pipeline) -> Pipeline:
    """The pipeline itself, or a new one if its stream has changed since `from_torch` read it."""
    origin = pipeline.origin
    assert origin is not None
    given, count = origin.dataset.given, origin.dataset.count
    if _state(divisions(given)[0]) == origin.state:
        return pipeline
    converted = from_stream(given, origin.swap, origin.split, pipeline.name, count)
    return replace(converted, spec_path=pipeline.spec_path)
