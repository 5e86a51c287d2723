"""The public functions that build, verify and clean up after stores."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, overload

from ppa import flags, machine
from ppa.api.pipelines import as_pipeline
from ppa.flags import Flag, Quantity, StrPath
from ppa.reporting.progress import show_progress

if TYPE_CHECKING:
    from ppa.advice.candidate import Candidate
    from ppa.building.build import BuiltStore
    from ppa.building.clean import Leftover
    from ppa.building.export.export import Export
    from ppa.building.verify import Verification
    from ppa.pipeline.pipeline import Pipeline
    from ppa.pipeline.strategy import Strategy


@overload
def build(
    pipeline: "Pipeline | StrPath", out: StrPath, *, format: None = None, **options: Any
) -> "BuiltStore": ...
@overload
def build(
    pipeline: "Pipeline | StrPath", out: StrPath, *, format: str, **options: Any
) -> "Export": ...
@flags.declares_flags  # type: ignore[misc]
def build(
    pipeline: "Pipeline | StrPath",
    out: StrPath,
    *,
    strategy: "Candidate | Strategy | None" = None,
    split: Annotated[
        str | Mapping[str, float] | None,
        Flag("SPLIT", "A split, or a mix such as packed=0.4,resize=0.6; else the latest advice."),
    ] = None,
    format: Annotated[
        str | None, Flag("NAME", "webdataset or parquet, for your own loader; else a store.")
    ] = None,
    rewrites: Annotated[
        str | None, Flag("A+B", "Inexact ones for that split, such as cap256+jpeg90.")
    ] = None,
    codec: Annotated[str | None, Flag("NAME", "none, lz4, zstd or gzip.")] = None,
    shard_size: Annotated[
        Quantity | None, Flag("SIZE", "About how large a shard is; else 256MiB.")
    ] = None,
    shuffle: Annotated[
        str | None, Flag("MODE", "full or block: what a Loader does by default.")
    ] = None,
    workers: Annotated[Quantity | None, Flag("N", "How many build; else one per core.")] = None,
    on_error: Annotated[
        str, Flag("fail|skip", "What to do with a sample that a stage fails on.")
    ] = "fail",
    max_rejects: Annotated[
        Quantity | None, Flag("N", "The most to skip, or a share such as 5%; else 1%, or 10.")
    ] = None,
    allow_frozen: Annotated[bool, flags.ALLOW_FROZEN] = False,
    overwrite: Annotated[bool, Flag(None, "Build every sample anew, over any store.")] = False,
    allow_drop: Annotated[
        bool, Flag(None, "Let an update remove over a tenth of the store.")
    ] = False,
    ray: Annotated[
        str | None, Flag("ADDRESS", "Build on this Ray cluster; local starts one.")
    ] = None,
    db: StrPath | None = None,
    quiet: bool = False,
) -> "BuiltStore | Export":
    """Run the offline stages, and keep their output in the folder or at the URL `out`.

    Without `strategy` or `split`, it builds what the pipeline's latest profile recommends.
    What the folder already holds of this store is kept. `workers` is how many build.
    `allow_drop` lets an update remove more than a tenth of the store's samples.
    `ray` is the address of a cluster to build on, or "local" to start one.
    With `format`, "webdataset" or "parquet", it writes such files in place of a store.
    """
    from ppa.building.build import StrategyRequest, build
    from ppa.building.update import BuildOptions
    from ppa.profiling.store_timing import add_loading_rate
    from ppa.storage.locations import parse_location

    request = StrategyRequest(strategy, split, codec, shard_size, shuffle, rewrites, db)
    skip_bad = flags.parse_choice("--on-error", on_error, ("fail", "skip")) == "skip"
    workers = machine.usable_cpus() if workers is None else flags.parse_count("--workers", workers)
    options = BuildOptions(workers, skip_bad, max_rejects, allow_frozen, overwrite, allow_drop, ray)
    with show_progress(quiet) as progress:
        pipeline = as_pipeline(pipeline)
        if format is not None:
            from ppa.building.export.export import export
            from ppa.building.export.formats import FORMATS

            name = flags.parse_choice("--format", format, FORMATS)
            return export(pipeline, parse_location(out), name, request, options, progress)
        store = build(pipeline, parse_location(out), request, options, progress)
        if store.outcome.predicted and store.outcome.built:
            progress.begin("Timing the store")
            add_loading_rate(pipeline, store)
        return store


def verify(
    store: StrPath,
    pipeline: "Pipeline | StrPath | None" = None,
    *,
    samples: Quantity = 8,
    repair: bool = False,
    quiet: bool = False,
) -> "Verification":
    """Check every checksum, and whether the source has changed. See the result's `ok`.

    With `pipeline` it also recomputes `samples`. `repair` rebuilds what is damaged or changed.
    """
    from ppa.building.verify import verify
    from ppa.storage.locations import parse_location

    pipeline = None if pipeline is None else as_pipeline(pipeline)
    count = flags.parse_count("--samples", samples)
    with show_progress(quiet) as progress:
        return verify(parse_location(store), pipeline, count, repair, progress)


def clean(folder: StrPath = ".", *, remove: bool = False) -> list["Leftover"]:
    """List or remove what killed commands left in `folder` and the folders in it."""
    from ppa.building.clean import clean
    from ppa.storage.locations import parse_location

    return clean(parse_location(folder), remove)
