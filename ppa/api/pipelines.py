"""Pipelines: making, profiling and choosing a strategy."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppa import flags
from ppa.api.results import report
from ppa.errors import InputError
from ppa.flags import CommaList, Quantity, StrPath
from ppa.reporting.progress import show_progress
from ppa.units import parse_time

if TYPE_CHECKING:
    from ppa.advice.advice import Advice
    from ppa.engine.check import Check
    from ppa.pipeline.pipeline import Pipeline
    from ppa.results.run import Run
    from ppa.sources.listing import SourceListing


DEMO_REPORT = "report.html"


def load(spec: StrPath, data: StrPath | None = None, *, swap: bool = True) -> Pipeline:
    """Read a YAML spec, whose source's path `data` replaces.

    `FILE.py:FUNCTION` instead calls that function, for a dataset, a DataLoader or a pipeline.
    """
    from ppa.pipeline import user_code
    from ppa.pipeline.load import load_spec
    from ppa.pipeline.pipeline import Pipeline

    if str(spec).endswith(".py"):
        raise InputError(f"name the function that makes the dataset, as in {spec}:make_dataset.")
    if not re.fullmatch(r".+\.py:[\w.]+", str(spec)):
        return load_spec(Path(spec), data)
    call = str(flags.parse_value("the function", user_code.absolute_reference, str(spec)))
    made = user_code.run_user_setup(str(spec), user_code.import_callable(call))
    if not isinstance(made, Pipeline):
        made = from_torch(made, swap=swap, name=user_code.callable_name(call))
    pipeline: Pipeline = made.made_from(call)
    return pipeline if data is None else pipeline.with_data(data)


def from_torch(
    dataset: Any,
    *,
    swap: bool = True,
    whole: bool = False,
    name: str | None = None,
    quiet: bool = False,
) -> Pipeline:
    """A pipeline that gives a map-style dataset's items, with each transform as a stage.

    A few items are run through it and compared with the dataset's own. Where they differ, the
    dataset runs whole. A DataLoader's batch size, order, samplers, collate function and
    `worker_init_fn` become the defaults of `Loader`, and `profile` times its workers.
    With `swap`, a torchvision transform becomes an op of ppa's where the two match. With
    `whole`, the dataset is one source, with its transforms inside it.
    """
    from ppa.pytorch.from_torch.convert import from_torch

    pipeline = from_torch(dataset, swap, not whole, name)
    with show_progress(quiet) as progress:
        if pipeline.origin and pipeline.origin.summary:
            progress.note(pipeline.origin.summary)
    return pipeline


def as_pipeline(given: Pipeline | StrPath) -> Pipeline:
    from ppa.pipeline.pipeline import Pipeline

    if not isinstance(given, Pipeline | str | os.PathLike):
        raise InputError(f"a pipeline is needed, not {given!r:.80}. See ppa.load and from_torch.")
    if not isinstance(given, Pipeline):
        return load(given)
    if given.origin is None:
        return given
    from ppa.pytorch.from_torch.convert import reconvert_if_changed

    return reconvert_if_changed(given)


def init(folder: StrPath, out: StrPath = "pipeline.yaml") -> SourceListing | None:
    """Write to `out` a starter spec for what is in `folder`, and return what was found."""
    from ppa.sources.starter.write_spec import write_starter_spec

    return write_starter_spec(folder, Path(out))


def check(pipeline: Pipeline | StrPath, *, samples: Quantity = 8) -> Check:
    """Run a few samples, and describe each stage's output."""
    from ppa.engine.check import check

    return check(as_pipeline(pipeline), flags.parse_count("--samples", samples))


def profile(
    pipeline: Pipeline | StrPath,
    *,
    samples: Quantity | None = None,
    budget: Quantity = "60s",
    batch_size: int = 64,
    splits: CommaList | None = None,
    codecs: CommaList | None = None,
    workers: CommaList | None = None,
    executors: CommaList | None = None,
    cache: CommaList | None = None,
    shard_sizes: CommaList | None = None,
    shuffles: CommaList | None = None,
    cpus: Quantity | None = None,
    disk: Quantity | None = None,
    scratch: StrPath | None = None,
    allow_frozen: bool = False,
    allow_lossy: bool = False,
    rewrites: CommaList | None = None,
    seed: int = 0,
    db: StrPath | None = None,
    quiet: bool = False,
) -> Run:
    """Time the pipeline's strategies on a sample of its source, saving each trial as it ends."""
    from ppa.profiling.options import ProfileOptions
    from ppa.profiling.profile import profile
    from ppa.results.database import database_path

    pipeline = as_pipeline(pipeline)
    options = ProfileOptions.of(
        pipeline, samples=samples, budget=budget, batch_size=batch_size, splits=splits,
        codecs=codecs, workers=workers, cache=cache, shard_sizes=shard_sizes, shuffles=shuffles,
        executors=executors, cpus=cpus, disk=disk, scratch=scratch, allow_frozen=allow_frozen,
        allow_lossy=allow_lossy, rewrites=rewrites, seed=seed,
    )  # fmt: skip
    with show_progress(quiet) as progress:
        return profile(pipeline, options, database_path(db), progress)


def recommend(
    run: Run | str | None = None,
    *,
    cpus: Quantity | None = None,
    disk: Quantity | None = None,
    source_disk: Quantity | None = None,
    iops: Quantity | None = None,
    ram: Quantity | None = None,
    storage: Quantity | None = None,
    dataset_size: Quantity | None = None,
    target: Quantity | None = None,
    objective: str | None = None,
    weights: CommaList | None = None,
    epochs: Quantity | None = None,
    cpu_price: Quantity | None = None,
    storage_price: Quantity | None = None,
    request_price: Quantity | None = None,
    mix: bool = False,
    exact: bool = False,
    confirm: bool = False,
    pipeline: Pipeline | StrPath | None = None,
    scratch: StrPath | None = None,
    db: StrPath | None = None,
    quiet: bool = False,
) -> Advice:
    """Choose a strategy from a run: by default the latest profile, for the machine it ran on."""
    from ppa.advice.advice import advise
    from ppa.advice.query import AdviceQuery
    from ppa.results.database import database_path
    from ppa.results.run import Run, find_run

    question = AdviceQuery.of(
        cpus=cpus, disk=disk, source_disk=source_disk, iops=iops, ram=ram, storage=storage,
        dataset_size=dataset_size, target=target, objective=objective, weights=weights,
        epochs=epochs, cpu_price=cpu_price, storage_price=storage_price,
        request_price=request_price, mix=mix, exact=exact,
    )  # fmt: skip
    found = run if isinstance(run, Run) else find_run(database_path(db), run)
    advice = advise(found, question)
    if not confirm:
        return advice

    from ppa.profiling.confirm import confirm as time_pick

    with show_progress(quiet) as progress:
        pipeline = None if pipeline is None else as_pipeline(pipeline)
        return replace(
            advice, confirmation=time_pick(advice, pipeline, scratch, found.db, progress)
        )


def demo(
    name: str = "images",
    *,
    data: StrPath | None = None,
    folder: StrPath = "ppa-demo",
    budget: Quantity = "60s",
    db: StrPath | None = None,
    quiet: bool = False,
) -> Run:
    """Profile a bundled pipeline on `data` or generated data. `folder` gets spec and report."""
    from ppa.sources.demo.folder import DEMOS, write_demo

    flags.parse_value("--budget", parse_time, budget)
    with show_progress(quiet) as progress:
        spec = write_demo(
            flags.parse_choice("demo", name, DEMOS), Path(folder), data is None, progress
        )
    run = profile(load(spec, data), budget=budget, scratch=folder, db=db, quiet=quiet)
    report(run, Path(folder, DEMO_REPORT))
    return run
