"""Timing what the stage table leaves out: whole batches, and the user's own transforms.

ppa swaps a dataset's transforms for its own ops, so its stages say little about the DataLoader
that the user has today. That one is converted again with nothing swapped, and timed.
"""

import contextlib
import copy
import math
import pickle
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ppa.engine.batcher import Batcher
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.inspection import inspect_stages
from ppa.engine.python_step import Seeding
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.spooling import needs_spool, preview_samples
from ppa.engine.stage_profile import profile_stages
from ppa.engine.steps import Sample
from ppa.pipeline.definitions import Stage
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.python import Python
from ppa.profiling.estimates import stage_records
from ppa.profiling.sample import choose_sample
from ppa.results.records import (
    BatchStageRecord,
    OriginalStageRecord,
    StageRecord,
    StageTimeRecord,
)
from ppa.sources.listing import SourceListing
from ppa.stats import Z90

_MOST_SAMPLES, _LARGEST_BATCH, _BATCH_BYTES, _MOST_BATCHES = 1000, 32, 64 * 2**20, 12
_READS_TO_CONVERT, _READS_TO_SPOOL = 200, 2000
"""About how many items `from_torch` reads, and how many of a stream's are copied."""

_BatchStep = tuple[str, str | None, Callable[[Any], Any]]
"""A name, a kind unless running it has to tell, and what it makes of the step before's result."""
_StageTime = tuple[str, str, float, float]
"""The columns of a `StageTimeRecord` that follow its ordinal."""


def time_loader_stages(
    pipeline: Pipeline, sample: SourceListing, stages: Sequence[StageRecord], seconds: float
) -> list[StageTimeRecord]:
    """Time ppa's work on batches, and the original's stages for about `seconds`.

    Whichever fails is left out, since the profile is of use without it. Faults show in the trials.
    """
    records: list[StageTimeRecord] = []
    with contextlib.suppress(Exception), _one_torch_thread():
        times = _time_batches(pipeline, sample, stages, seconds / 4, as_original=False)
        records += [BatchStageRecord(n, *it) for n, it in enumerate(times)]
    with contextlib.suppress(Exception), _one_torch_thread():
        times = _time_original(pipeline, sample, stages, seconds) if pipeline.origin else []
        records += [OriginalStageRecord(n, *it) for n, it in enumerate(times)]
    return records


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """As in a worker. Else a thread's clock would miss what torch shares out."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def _time_original(
    pipeline: Pipeline, sample: SourceListing, stages: Sequence[StageRecord], seconds: float
) -> list[_StageTime]:
    from ppa.pytorch.from_torch.convert import from_torch

    own, origin, count = pipeline, pipeline.origin, len(sample)
    assert origin is not None
    if origin.swapped or not all(isinstance(stage, Python) for stage in pipeline.stages):
        reads = _READS_TO_CONVERT + (_READS_TO_SPOOL if needs_spool(pipeline) else 0)
        if reads * sum(it.cpu_us for it in stages) / 1e6 > max(5 * seconds, 1):
            return []  # the trials need that time more
        given = origin.dataset if origin.loader is None else origin.loader
        own = from_torch(
            origin.prefetcher.timm_loader if origin.prefetcher else given, False, origin.split, None
        )
        sample = choose_sample(preview_samples(own), _MOST_SAMPLES, 0)
        own = inspect_stages(own, SampleIndex.from_source(own, sample), reruns=False)
        profile = profile_stages(own, sample, seconds=seconds)
        source, *rest = stage_records(own, profile)
        # A stream's samples come from a spool here, so only the profile has timed its reading.
        stages = [stages[0] if needs_spool(own) else source, *rest]
        sample, count = profile.good_part(sample), len(profile.good)
    reading = "reading files" if own.source.plain else "the dataset's own code"
    names = ["reading the stream" if needs_spool(own) else reading, *map(_own_name, own.stages)]
    kinds = [
        "decode" if it.stage.startswith("decode_") and not it.random else it.kind for it in stages
    ]
    times = [
        (name, kind, it.cpu_us, Z90 * it.cpu_variation / math.sqrt(count))
        for name, kind, it in zip(names, kinds, stages, strict=True)
    ]
    with contextlib.suppress(Exception):  # such as items that torch can't batch
        times += _time_batches(own, sample, stages, seconds / 4, as_original=True)
    return times


def _own_name(stage: Stage) -> str:
    """The class or function that a stage was named after, as the user spells it."""
    from ppa.pytorch.from_torch.stages import transform_name, unique_name

    name = transform_name(stage.call) if isinstance(stage, Python) else ""
    return name if name and stage.name.startswith(unique_name(name, [])) else stage.name


def _time_batches(
    pipeline: Pipeline,
    sample: SourceListing,
    stages: Sequence[StageRecord],
    seconds: float,
    as_original: bool,
) -> list[_StageTime]:
    """Load one batch's samples, and time making a batch of them again and again."""
    affordable = 1e6 * seconds / max(sum(it.cpu_us for it in stages), 1)
    most = min(affordable, _BATCH_BYTES / max(stages[-1].bytes_out, 1), _LARGEST_BATCH)
    size = 2 * max(int(most) // 2, 1)  # timm mixes only even batches
    index = SampleIndex.from_source(pipeline, sample)
    engine = Engine(pipeline, index, EngineOptions(collates=False, seeding=Seeding(True)))
    per_task, rows = engine.batcher.task_size(size, 1), np.resize(np.arange(len(index)), 64 * size)
    tasks = (BatchTask(0, rows[at : at + per_task]) for at in range(0, len(rows), per_task))
    loaded = engine.batcher.batches(map(engine.load, tasks), size, 0, False)
    samples = next(batch.samples for _, batches in loaded for batch in batches)

    origin, steps = pipeline.origin, _engine_steps(engine.batcher, samples)
    if origin and (as_original or origin.collate):
        steps = _collate_steps(origin, samples)
    took, kinds, deadline = defaultdict[int, list[float]](list), dict[int, str](), math.inf
    for number in range(1 + _MOST_BATCHES):
        value = None
        for place, (_, kind, step) in enumerate(steps):
            before, started = kind or _random_states(), time.thread_time_ns()
            value = step(value)
            took[place].append((time.thread_time_ns() - started) / 1000 / len(samples))
            drew = not kind and (before != _random_states() or kinds.get(place) == "augment")
            kinds[place] = kind or ("augment" if drew else "collate")
        if number > 1 and time.monotonic() > deadline:
            break
        deadline = min(deadline, time.monotonic() + seconds)
    times = []
    for place, (name, _, _) in enumerate(steps):
        each = np.array(took[place][1:])  # the first loads code and maps memory
        margin = Z90 * each.std() / max(each.mean(), 1e-9) / math.sqrt(len(each))
        times += [(name, kinds[place], float(each.mean()), float(margin))] if name else []
    return times


def _random_states() -> bytes:
    of_torch = sys.modules["torch"].get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))  # noqa: NPY002


def _engine_steps(batcher: Batcher, samples: list[Sample]) -> list[_BatchStep]:
    """Collating and the batch stages. A step without a name only makes the next one's input."""
    pipeline, rng = batcher.pipeline, np.random.default_rng(0)

    def step_of(stage: Any) -> _BatchStep:
        op = stage.model_copy(update={"field": pipeline.field_of(stage)})
        return stage.name, pipeline.work_of(stage), lambda batch: batch | op.apply(batch, rng)

    # Fused kernels write straight into the batch, and labels are looked up all at once.
    apart = {*batcher.fused, "label"}
    rest = [{name: it for name, it in sample.items() if name not in apart} for sample in samples]
    steps: list[_BatchStep] = [("collating", "collate", lambda _: batcher.collate(rest))]
    steps = steps if rest[0] else []
    if pipeline.batch_stages:
        steps.append(("", "collate", lambda _: batcher.collate(samples)))
    return [*steps, *map(step_of, pipeline.batch_stages)]


def _collate_steps(origin: TorchOrigin, samples: list[Sample]) -> list[_BatchStep]:
    """The user's collate function, and what timm's prefetcher does if that is on the CPU."""
    from torch.utils.data import default_collate

    from ppa.pipeline.user_code import callable_name
    from ppa.pytorch.item_structure import to_item

    collate = origin.own_collate or default_collate
    steps: list[_BatchStep] = [
        ("", "collate", lambda _: [to_item(copy.deepcopy(it), origin) for it in samples]),
        (callable_name(collate), None, collate),
    ]
    if origin.prefetcher and origin.prefetcher.device.type == "cpu":
        loader = origin.prefetcher.on_cpu(None)
        erasing, loader.random_erasing = loader.random_erasing, None

        def normalized(batch: Any) -> Any:
            loader.loader = [batch]
            return next(iter(loader))[0]

        steps.append((callable_name(loader), "transform", normalized))
        steps += [(callable_name(erasing), "augment", erasing)] if erasing else []
    return steps
