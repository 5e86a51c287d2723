from typing import Annotated

import typer

import ppa
from ppa.cli.shared import (
    AllowFrozenOption,
    DataOption,
    DbOption,
    JsonOption,
    NoSwapOption,
    ScratchOption,
    SpecArgument,
    option,
    show_advice,
)

EXAMPLES = ["ppa profile pipelines/images.yaml --data photos", "ppa profile train.py:make_dataset"]
_AXES, _LIMITS = "What to time (lists take commas)", "Limits to emulate"


def command(
    spec: SpecArgument,
    data: DataOption = None,
    no_swap: NoSwapOption = False,
    samples: Annotated[
        str | None, option("N", "How many to profile; else up to 1,000, by the budget.")
    ] = None,
    budget: Annotated[str, option("TIME", "How long to take, materialising included.")] = "60s",
    batch_size: Annotated[int, option("N", "Samples in a batch.")] = 64,
    splits: Annotated[
        str | None, option("A,B", "none, packed or stage names; else all.", _AXES)
    ] = None,
    codecs: Annotated[
        str | None, option("A,B", "none, lz4, zstd, gzip; else those that may win.", _AXES)
    ] = None,
    workers: Annotated[
        str | None, option("1,2", "Worker counts; else 1, 2, 4 up to the cores.", _AXES)
    ] = None,
    executors: Annotated[
        str | None, option("A,B", "threads, processes, dataloader; else those that may win.", _AXES)
    ] = None,
    cache: Annotated[
        str | None, option("A,B", "cold, warm, memory; else cold and warm.", _AXES)
    ] = None,
    shard_sizes: Annotated[str | None, option("A,B", "Such as 16MB,256MB.", _AXES)] = None,
    shuffles: Annotated[str | None, option("A,B", "full, block.", _AXES)] = None,
    allow_frozen: AllowFrozenOption = False,
    allow_lossy: Annotated[
        bool, typer.Option("--allow-lossy", help="Also time inexact rewrites, with their error.")
    ] = False,
    rewrites: Annotated[
        str | None, option("A,B", "Inexact ones, such as jpeg75,cap320+jpeg95.", _AXES)
    ] = None,
    cpus: Annotated[str | None, option("N", "Run on only this many cores.", _LIMITS)] = None,
    disk: Annotated[
        str | None, option("RATE", "Pace cold reads: 200MB/s, or a preset.", _LIMITS)
    ] = None,
    scratch: ScratchOption = None,
    seed: Annotated[int, option("N", "Decides the sample and the order of trials.")] = 0,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time every split of a pipeline, and recommend one."""
    pipeline = ppa.load(spec, data, swap=not no_swap)
    run = ppa.profile(
        pipeline, executors=executors, allow_lossy=allow_lossy, rewrites=rewrites,
        samples=samples, budget=budget, batch_size=batch_size, splits=splits,
        codecs=codecs, workers=workers, cache=cache, shard_sizes=shard_sizes, shuffles=shuffles,
        allow_frozen=allow_frozen, cpus=cpus, disk=disk, scratch=scratch, seed=seed, db=db,
    )  # fmt: skip
    show_advice(ppa.recommend(run), as_json, measurements=True)
