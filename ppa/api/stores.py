"""Stores: building and looking after them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ppa import flags
from ppa.api.pipelines import as_pipeline
from ppa.flags import Place, Quantity
from ppa.reporting.progress import shown

if TYPE_CHECKING:
    from ppa.advice.candidate import Candidate
    from ppa.engine.building.clean import Leftover
    from ppa.engine.building.verify import Verification
    from ppa.measure.outcome import BuiltStore
    from ppa.spec.pipeline import Pipeline
    from ppa.spec.strategy import Strategy


def build(
    pipeline: Pipeline | Place,
    out: Place,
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
    db: Place | None = None,
    quiet: bool = False,
) -> BuiltStore:
    """Run the offline stages, and keep their output in the folder or at the URL `out`.

    Without `strategy` or `split`, it builds what the pipeline's latest profile recommends.
    What the folder already holds of this store is kept. `workers` is how many build.
    `allow_drop` lets an update remove more than a tenth of the store's samples.
    `ray` is the address of a cluster to build on, or "local" to start one.
    """
    from ppa.measure.build import Wish, build
    from ppa.remote.url import given

    wish = Wish(strategy, split, codec, shard_size, shuffle, rewrites)
    skip_bad = flags.choice("--on-error", on_error, ("fail", "skip")) == "skip"
    with shown(quiet) as progress:
        return build(
            as_pipeline(pipeline),
            given(out),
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
    store: Place,
    pipeline: Pipeline | Place | None = None,
    *,
    samples: Quantity = 8,
    repair: bool = False,
    quiet: bool = False,
) -> Verification:
    """Check every checksum, and whether the source has changed. See the result's `ok`.

    With `pipeline` it also recomputes `samples`. `repair` rebuilds what is damaged or changed.
    """
    from ppa.engine.building.verify import verify
    from ppa.remote.url import given

    pipeline = None if pipeline is None else as_pipeline(pipeline)
    count = flags.count("--samples", samples)
    with shown(quiet) as progress:
        return verify(given(store), pipeline, count, repair, progress)


def clean(folder: Place = ".", *, remove: bool = False) -> list[Leftover]:
    """List or remove what killed commands left in `folder` and the folders in it."""
    from ppa.engine.building.clean import clean
    from ppa.remote.url import given

    return clean(given(folder), remove)
