"""The public functions that load, check and profile a pipeline, and recommend a strategy."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ppa import flags
from ppa.api.results import report
from ppa.errors import InputError
from ppa.flags import CommaList, Flag, Quantity, StrPath, database_path
from ppa.reporting.progress import show_progress
from ppa.units import parse_time
from ppa.wording import audience

if TYPE_CHECKING:
    from ppa.advice.advice import Advice
    from ppa.engine.check import Check
    from ppa.pipeline.pipeline import Pipeline
    from ppa.results.run import Run
    from ppa.sources.listing import SourceListing

DEMO_REPORT = "report.html"
_AXES, _LIMITS = "What to time (lists take commas)", "Limits to emulate"
_MACHINE, _GOAL = "The machine and dataset (else as profiled)", "The goal"
_DISK_HELP = f"200MB/s, or one of {', '.join(flags.DISK_PRESETS)}."


def load(spec: StrPath, data: StrPath | None = None, *, swap: bool = True) -> "Pipeline":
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
    count: int | None = None,
    name: str | None = None,
    quiet: bool = False,
) -> "Pipeline":
    """A pipeline that gives a torch dataset's items, with each transform as a stage.

    A few items are run through it and compared with the dataset's own. Where they differ, the
    dataset runs whole. A DataLoader's batch size, order, samplers, collate function and
    `worker_init_fn` become the defaults of `Loader`, and `profile` times its workers.
    With `swap`, a transform of torchvision, timm or albumentations becomes an op of ppa's where
    the two match. With `whole`, the dataset is one source, with its transforms inside it.
    An `IterableDataset` is loaded from a store, which takes no more than `count` of its samples.
    """
    from ppa.pytorch.from_torch.convert import from_torch

    pipeline = from_torch(dataset, swap, not whole, name, count=count)
    with show_progress(quiet) as progress:
        if pipeline.origin and pipeline.origin.summary:
            progress.note(pipeline.origin.summary)
    return pipeline


def as_pipeline(given: "Pipeline | StrPath") -> "Pipeline":
    """The pipeline that a public function was given, as an object or as a spec's path."""
    from ppa.pipeline.pipeline import Pipeline

    if not isinstance(given, Pipeline | str | os.PathLike):
        raise InputError(f"a pipeline is needed, not {given!r:.80}. See ppa.load and from_torch.")
    if not isinstance(given, Pipeline):
        return load(given)
    if given.origin is None:
        return given
    from ppa.pytorch.from_torch.convert import reconvert_if_changed

    return reconvert_if_changed(given)


def init(
    folder: StrPath, out: StrPath = "pipeline.yaml", *, task: str | None = None
) -> "SourceListing | None":
    """Write to `out` a starter spec for what is in `folder`, and return what was found."""
    from ppa.sources.starter.write_spec import write_starter_spec

    return write_starter_spec(folder, Path(out), task)


def check(
    pipeline: "Pipeline | StrPath", *, samples: Quantity = 8, show: StrPath | None = None
) -> "Check":
    """Run a few samples, and describe each stage's output. `show` is a PNG to draw them in."""
    from ppa.engine.check import check
    from ppa.reporting.contact_sheet import write_contact_sheet

    pipeline, count = as_pipeline(pipeline), flags.parse_count("--samples", samples)
    checked = check(pipeline, count)
    if show is not None:
        write_contact_sheet(pipeline, count, Path(show).expanduser())
    return checked


# The one declaration of a profile's options. `ppa profile` takes its flags and help from it.
@flags.declares_flags
def profile(
    pipeline: "Pipeline | StrPath",
    *,
    samples: Annotated[
        Quantity | None, Flag("N", "How many to profile; else up to 1,000, by the budget.")
    ] = None,
    budget: Annotated[Quantity, Flag("TIME", "How long to take, materialising included.")] = "60s",
    batch_size: Annotated[
        Quantity | None, Flag("N", "Samples in a batch; else your DataLoader's, or 64.")
    ] = None,
    splits: Annotated[
        CommaList | None, Flag("A,B", "none, packed or stage names; else all.", _AXES)
    ] = None,
    codecs: Annotated[
        CommaList | None, Flag("A,B", "none, lz4, zstd, gzip; else those that may win.", _AXES)
    ] = None,
    workers: Annotated[
        CommaList | None, Flag("1,2", "Worker counts; else 1, 2, 4 up to the cores.", _AXES)
    ] = None,
    executors: Annotated[
        CommaList | None,
        Flag("A,B", "threads, processes, dataloader; else those that may win.", _AXES),
    ] = None,
    cache: Annotated[
        CommaList | None, Flag("A,B", "cold, warm, memory; else cold and warm.", _AXES)
    ] = None,
    shard_sizes: Annotated[CommaList | None, Flag("A,B", "Such as 16MB,256MB.", _AXES)] = None,
    shuffles: Annotated[CommaList | None, Flag("A,B", "full, block.", _AXES)] = None,
    cpus: Annotated[Quantity | None, Flag("N", "Run on only this many cores.", _LIMITS)] = None,
    disk: Annotated[
        Quantity | None, Flag("RATE", "Pace cold reads: 200MB/s, or a preset.", _LIMITS)
    ] = None,
    scratch: Annotated[StrPath | None, flags.SCRATCH] = None,
    allow_frozen: Annotated[bool, flags.ALLOW_FROZEN] = False,
    allow_lossy: Annotated[
        bool, Flag(None, "Also time inexact rewrites, with their error.")
    ] = False,
    rewrites: Annotated[
        CommaList | None, Flag("A,B", "Inexact ones, such as jpeg75,cap320+jpeg95.", _AXES)
    ] = None,
    seed: Annotated[int, Flag("N", "Decides the sample and the order of trials.")] = 0,
    no_pictures: Annotated[bool, Flag(None, "Keep no pictures of samples for the report.")] = False,
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Run":
    """Time the pipeline's strategies on a sample of its source, saving each trial as it ends."""
    arguments = _without(locals(), "pipeline", "no_pictures", "db", "quiet")
    from ppa.profiling.options import ProfileOptions
    from ppa.profiling.profile import run_profile
    from ppa.reporting.stage_pictures import draw_stage_pictures

    pipeline = as_pipeline(pipeline)
    options = ProfileOptions.of(pipeline, **arguments)
    with show_progress(quiet) as progress:
        draw = None if no_pictures else draw_stage_pictures
        run = run_profile(pipeline, options, database_path(db), progress, draw, gated=True)
        if run.line_report and not audience.on_command_line:  # which prints it with the advice
            progress.note(run.line_report)
    return run


def _without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


# `ppa recommend` and `ppa report` both take their flags and help from this.
@flags.declares_flags
def recommend(
    run: "Run | str | None" = None,
    *,
    cpus: Annotated[Quantity | None, Flag("N", "Cores for loading.", _MACHINE)] = None,
    disk: Annotated[Quantity | None, Flag("RATE", _DISK_HELP, _MACHINE)] = None,
    source_disk: Annotated[
        Quantity | None, Flag("RATE", "The source's disk, if it is another.", _MACHINE)
    ] = None,
    iops: Annotated[Quantity | None, Flag("N", "The disk's reads a second.", _MACHINE)] = None,
    ram: Annotated[Quantity | None, Flag("SIZE", "Memory free for caching.", _MACHINE)] = None,
    dataset_size: Annotated[
        Quantity | None, Flag("N", "Samples in the full source.", _MACHINE)
    ] = None,
    storage: Annotated[
        Quantity | None, Flag("SIZE", "The most that the store may take.", _GOAL)
    ] = None,
    target: Annotated[
        Quantity | None, Flag("N", "Samples a second that the model can take.", _GOAL)
    ] = None,
    objective: Annotated[
        str | None, Flag("NAME", "speed (the default), time or cost.", _GOAL)
    ] = None,
    weights: Annotated[
        CommaList | None, Flag("P,S,T", "Weigh build time, storage and throughput.", _GOAL)
    ] = None,
    epochs: Annotated[Quantity | None, Flag("N", "For time and cost; else 100.", _GOAL)] = None,
    cpu_price: Annotated[Quantity | None, Flag("N", "Of a core-hour; else 0.04.", _GOAL)] = None,
    storage_price: Annotated[Quantity | None, Flag("N", "Of a GB-month; else 0.08.", _GOAL)] = None,
    request_price: Annotated[
        Quantity | None, Flag("N", "Of 1,000 reads of object storage; else 0.0004.", _GOAL)
    ] = None,
    mix: Annotated[bool, Flag(None, "Allow a mix of splits.", _GOAL)] = False,
    exact: Annotated[bool, Flag(None, "Leave out inexact rewrites.", _GOAL)] = False,
    confirm: bool = False,
    pipeline: "Pipeline | StrPath | None" = None,
    scratch: StrPath | None = None,
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Advice":
    """Choose a strategy from a run: by default the latest profile, for the machine it ran on."""
    query = _without(locals(), "run", "confirm", "pipeline", "scratch", "db", "quiet")
    from ppa.advice.advice import advise
    from ppa.advice.query import AdviceQuery
    from ppa.results.run import Run, find_run

    checked = AdviceQuery.of(**query)
    found = run if isinstance(run, Run) else find_run(database_path(db), run)
    advice = advise(found, checked)
    if not confirm:
        return advice

    from ppa.profiling.confirm import confirm_advice

    with show_progress(quiet) as progress:
        pipeline = None if pipeline is None else as_pipeline(pipeline)
        confirmation = confirm_advice(advice, pipeline, scratch, progress)
    return replace(advice, confirmation=confirmation)


def demo(
    name: str = "images",
    *,
    data: StrPath | None = None,
    folder: StrPath = "ppa-demo",
    budget: Quantity = "60s",
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Run":
    """Profile a bundled pipeline on `data` or generated data. `folder` gets spec and report."""
    from ppa.sources.demo.folder import DEMOS, write_demo

    flags.parse_value("--budget", parse_time, budget)
    flags.parse_choice("demo", name, DEMOS)
    with show_progress(quiet) as progress:
        spec = write_demo(name, Path(folder), data is None, progress)
    run = profile(load(spec, data), budget=budget, scratch=folder, db=db, quiet=quiet)
    report(run, Path(folder, DEMO_REPORT))
    return run
