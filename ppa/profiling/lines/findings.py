"""A profile's findings on a dataset's own code: its slow lines, and how to make it split."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from ppa.engine.document_groups import list_samples
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import splits_of
from ppa.pipeline.strategy import NONE
from ppa.pipeline.stream_source import StreamSource
from ppa.profiling.lines.line_profile import LineProfiler, LineTime
from ppa.results.records import LINES, SLOWEST_LINE, SPLIT_CHANGE, Finding, StageRecord
from ppa.units import format_duration

MOST_LINES, LEAST_SHARE = 6, 0.03
_READS_TO_CONVERT = 200
"""About how many items `from_torch` reads."""
_BY_HAND = (
    "Its items are random, so none can be stored. To let it split, load the image first, and then "
    "give it to a method that has all the random lines."
)


def is_worth_timing(pipeline: Pipeline, stages: Sequence[StageRecord]) -> bool:
    """Whether it is a map-style dataset that runs whole, or whose own code takes the most time."""
    is_stream = isinstance(pipeline.source, StreamSource)  # which has no item to take by index
    if not pipeline.origin or is_stream or not pipeline.runs_users_code():
        return False
    dataset, runs_whole = (
        pipeline.origin.dataset,
        len(pipeline.stages) == len(pipeline.batch_stages),
    )
    is_slowest = 2 * stages[0].cpu_us > sum(stage.cpu_us for stage in stages)
    return hasattr(dataset, "__len__") and (runs_whole or is_slowest)


def judge_lines(pipeline: Pipeline, is_random: bool, seconds: float, seed: int) -> list[Finding]:
    """Time the dataset's lines for about `seconds`. `is_random` is said of the source's items."""
    from ppa.pytorch.from_torch.libraries.torch import dataset_parts

    assert pipeline.origin is not None
    dataset, suggests = pipeline.origin.dataset, is_random and pipeline.origin.split
    try:
        if pipeline.origin.worker_init:
            pipeline.origin.worker_init()
        methods = (inspect.unwrap(type(it).__getitem__) for it, _ in dataset_parts(dataset))
        own = (it for it in filter(inspect.isfunction, methods) if "torch." not in it.__module__)
        files = {it.__code__.co_filename for it in own}
        profiler = LineProfiler(dataset, seconds, seed, files)
        total_s, lines = profiler.time_lines()
    except Exception as error:  # the profile is of use without them
        return [Finding(LINES, "not_applicable", f"The dataset's lines were not timed: {error!r}.")]
    if not lines:
        return []
    found = [_slowest(lines[0], total_s), _table(lines, total_s)]
    if suggests and any(line.draws_first for line in lines):
        found.append(_change(profiler, dataset, total_s * _READS_TO_CONVERT < max(2, 2 * seconds)))
    return found


def _slowest(line: LineTime, total_s: float) -> Finding:
    took = f"{line.seconds / total_s:.0%} of a sample's {format_duration(total_s)}"
    ending = f": {line.text}" if line.text else "."
    return Finding(SLOWEST_LINE, "passed", f"{line.file}:{line.line} takes {took}{ending}")


def _table(lines: Sequence[LineTime], total_s: float) -> Finding:
    costly = [it for it in lines[:MOST_LINES] if it.seconds >= LEAST_SHARE * total_s]
    shown = [it for it in lines if it in costly or it.draws_first]
    shown.sort(key=lambda it: (it.file, it.line))
    width = max((len(f"{it.file}:{it.line}") for it in shown), default=0)
    rows = [f"Where __getitem__ spends {format_duration(total_s)} a sample:"]
    for it in shown:
        place, mark = f"{it.file}:{it.line}", "  ← the first random draw" if it.draws_first else ""
        took = f"{it.seconds / total_s:4.0%} {1000 * it.seconds:8.2f} ms"
        rows.append(f"{took}  {place:{width}}  {it.text}".rstrip() + mark)
    if not all(it.text for it in shown):
        rows.append("Its source is missing or was edited, so these times are approximate.")
    return Finding(LINES, "passed", "\n".join(rows))


def _splits(dataset: Any) -> bool:
    """Whether some of the dataset's work can be stored."""
    from ppa.pytorch.from_torch.convert import from_torch

    with contextlib.suppress(Exception):
        pipeline = from_torch(dataset, swap=False, split=True, name=None)
        samples = SampleIndex.from_source(pipeline, list_samples(pipeline))
        splits = splits_of(inspect_stages(pipeline, samples, reruns=False))
        return any(it.allowed(allow_frozen=False) for it in splits if it.name != NONE)
    return False


def _change(profiler: LineProfiler, dataset: Any, has_time_to_convert: bool) -> Finding:
    for change in profiler.changes():
        with change.applied():
            if has_time_to_convert and not _splits(dataset):
                continue
        message = (
            f"Its items are random, so none can be stored. This change kept them the same, and "
            f"{'lets' if has_time_to_convert else 'should let'} ppa store what comes before "
            f"{change.name}:"
        )
        return Finding(SPLIT_CHANGE, "fired", message, change.diff())
    return Finding(SPLIT_CHANGE, "fired", _BY_HAND)
