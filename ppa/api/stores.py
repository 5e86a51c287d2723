"""Stores: building and looking after them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ppa import flags
from ppa.api.pipelines import as_pipeline
from ppa.flags import Quantity, StrPath
from ppa.reporting.progress import show_progress

if TYPE_CHECKING:
    from ppa.advice.candidate import Candidate
    from ppa.building.clean import Leftover
    from ppa.building.verify import Verification
    from ppa.pipeline.pipeline import Pipeline
    from ppa.pipeline.strategy import Strategy
    from ppa.profiling.store_timing import BuiltStore


def build(
    pipeline: Pipeline | StrPath,
    out: StrPath,
    *,
    strategy: Candidate | Strategy | None = None,
    split: str | Mapping[str, float] | None = None,
    rewrites: str | None = None,
    codec: str | None = None,
    shard_size: Quantity | None = None,
    shuffle: str | None = None,
    workers: Quantity | None = None,
    on_error: str = "fail",
    max_rejects: Quantity | None = None,
    allow_frozen: bool = False,
    overwrite: bool = False,
    allow_drop: bool = False,
    ray: str | None = None,
    db: StrPath | None = None,
    quiet: bool = False,
) -> BuiltStore:
    """Run the offline stages, and keep their output in the folder or at the URL `out`.

    Without `strategy` or `split`, it builds what the pipeline's latest profile recommends.
    What the folder already holds of this store is kept. `workers` is how many build.
    `allow_drop` lets an update remove more than a tenth of the store's samples.
    `ray` is the address of a cluster to build on, or "local" to start one.
    """
    from ppa.building.build import StrategyRequest, build
    from ppa.storage.locations import parse_location

    wish = StrategyRequest(strategy, split, codec, shard_size, shuffle, rewrites)
    skip_bad = flags.parse_choice("--on-error", on_error, ("fail", "skip")) == "skip"
    with show_progress(quiet) as progress:
        return build(
            as_pipeline(pipeline),
            parse_location(out),
            wish,
            db,
            progress,
            workers=workers,
            skip_bad=skip_bad,
            max_rejects=max_rejects,
            allow_frozen=allow_frozen,
            overwrite=overwrite,
            allow_drop=allow_drop,
            ray=ray,
        )


def verify(
    store: StrPath,
    pipeline: Pipeline | StrPath | None = None,
    *,
    samples: Quantity = 8,
    repair: bool = False,
    quiet: bool = False,
) -> Verification:
    """Check every checksum, and whether the source has changed. See the result's `ok`.

    With `pipeline` it also recomputes `samples`. `repair` rebuilds what is damaged or changed.
    """
    from ppa.building.verify import verify
    from ppa.storage.locations import parse_location

    pipeline = None if pipeline is None else as_pipeline(pipeline)
    count = flags.parse_count("--samples", samples)
    with show_progress(quiet) as progress:
        return verify(parse_location(store), pipeline, count, repair, progress)


def clean(folder: StrPath = ".", *, remove: bool = False) -> list[Leftover]:
    """List or remove what killed commands left in `folder` and the folders in it."""
    from ppa.building.clean import clean
    from ppa.storage.locations import parse_location

    return clean(parse_location(folder), remove)
