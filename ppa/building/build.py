"""`ppa build` from start to end: choose the strategy, list the source, and update the store."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ppa.advice.advice import advise, candidate_search
from ppa.advice.candidate import Candidate
from ppa.advice.query import AdviceQuery
from ppa.building.staleness import refresh_code_fingerprints, with_store_swaps
from ppa.building.store_folder import read_manifest
from ppa.building.stream_update import StreamUpdate
from ppa.building.update import BuildOptions, StoreUpdate
from ppa.engine.document_groups import documents_of, list_samples
from ppa.engine.spooling import needs_spool
from ppa.errors import Error, InputError, StoreError
from ppa.flags import Quantity, StrPath, database_path, parse_optional
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import splits_of
from ppa.pipeline.strategy import NONE, ORIGINAL, PACKED, Strategy, parse_shares
from ppa.progress import Progress
from ppa.results.database import LOCK_TIMEOUT_S
from ppa.results.run import Run, find_run
from ppa.storage.locations import Location, storage_path
from ppa.store.manifest import Manifest
from ppa.store.store import Store
from ppa.units import parse_size


@dataclass(frozen=True)
class BuildOutcome:
    """What a build did and how long it took, beside what the pipeline's profile predicted."""

    built: int
    """How many source samples went through the stages. The rest were there already."""
    build_s: float
    predicted: Candidate | None
    batch_size: int | None
    """That of the profile."""
    samples_per_s: float | None = None
    """Loading, timed briefly, with the page cache as the build left it."""


class BuiltStore(Store):
    """A store with the `outcome` of the build that has just made it."""

    outcome: BuildOutcome


@dataclass(frozen=True)
class StrategyRequest:
    """The arguments of `ppa.build` that choose the store's strategy, as the user gave them."""

    strategy: Candidate | Strategy | None
    split: str | Mapping[str, float] | None
    codec: str | None
    shard_size: Quantity | None
    shuffle: str | None
    rewrites: str | None
    db: StrPath | None
    """The results file, whose latest profile of the pipeline advises if nothing else is given."""

    def resolve(
        self, pipeline: Pipeline, advised: Strategy | None, folder: Location, earliest: str = NONE
    ) -> Strategy:
        """The strategy to build. A store in `folder` keeps its way of being read.

        `earliest` is the first split that the source allows.
        """
        chosen = getattr(self.strategy, "strategy", self.strategy) or advised
        if self.strategy is not None and self.split is not None:
            raise InputError("give build a strategy or a split, not both.")
        if self.rewrites and self.split is None:
            raise InputError("a rewrite belongs to a split. Give --split too.")
        if self.split is not None:
            shares = parse_shares(self.split, [split.name for split in splits_of(pipeline)])
            chosen = Strategy(shares, rewrites=self.rewrites or "")
            with contextlib.suppress(StoreError):
                if (old := Manifest.read(folder).chosen_strategy()).shares == chosen.shares:
                    chosen = replace(
                        chosen, shuffle=old.shuffle, workers=old.workers, executor=old.executor
                    )
        if not isinstance(chosen, Strategy):
            raise InputError(f"strategy takes a candidate such as advice.best, not {chosen!r:.80}.")
        if chosen.split == ORIGINAL:  # the nearest that a store comes to it
            chosen = Strategy.at(earliest)
        size = parse_optional("--shard-size", parse_size, self.shard_size) or chosen.shard_bytes
        codec, shuffle = self.codec or chosen.codec, self.shuffle or chosen.shuffle
        return replace(chosen, codec=codec, shuffle=shuffle, shard_bytes=max(1, round(size)))


def _predict(run: Run, query: AdviceQuery, strategy: Strategy) -> Candidate | None:
    """What a profile predicts for the strategy, if it timed each of its splits."""
    search = candidate_search(run, query)
    costs = {
        cost.split: cost
        for cost in search.preferred
        if cost.rewrites == strategy.rewrites and (cost.in_source or cost.codec == strategy.codec)
    }
    if not all(split in costs and costs[split].is_timed for split, _ in strategy.shares):
        return None
    return search.best_of([(costs[split], share) for split, share in strategy.shares])


def build(
    pipeline: Pipeline,
    folder: Location,
    request: StrategyRequest,
    options: BuildOptions,
    progress: Progress,
) -> BuiltStore:
    """Build the store that `request` asks for in `folder`, keeping what is there of it."""
    started, run = time.monotonic(), None
    storage_path(folder).refuse_if_read_only("--out")
    with contextlib.suppress(Error):  # the update reports a damaged store
        if pipeline.origin and not options.overwrite and (old := read_manifest(folder)):
            pipeline = with_store_swaps(pipeline, old)
    needs_advice = request.strategy is None and request.split is None and not request.rewrites
    try:
        db, wait_s = database_path(request.db), LOCK_TIMEOUT_S if needs_advice else 0.2
        run = find_run(db, fingerprint=pipeline.fingerprint(), patience_s=wait_s)
    except Error as error:
        if needs_advice:
            raise InputError(f"no --split was given, and {error}") from None

    progress.begin("Listing the source")
    refresh_code_fingerprints(pipeline)
    listing = None if needs_spool(pipeline) else list_samples(pipeline).stamped_for(None)
    for note in listing.notes if listing else ():
        progress.note(note)
    query = AdviceQuery(dataset_size=len(documents_of(listing)) if listing else None)
    advised = (run.advised or advise(run, query).best.strategy) if run and needs_advice else None
    strategy = request.resolve(pipeline, advised, folder, NONE if listing else PACKED)
    if run and advised:
        progress.note(f"Building {strategy.strategy_id}, as run {run.run_id} recommends.")
    predicted = _predict(run, query, strategy) if run else None
    if predicted and strategy.executor is None:
        strategy = replace(strategy, executor=predicted.executor)

    if listing:
        built = StoreUpdate(pipeline, listing, folder, strategy, options, progress).run()
    else:
        built = StreamUpdate(pipeline, folder, strategy, options, progress).run()
    store, batch_size = BuiltStore(folder), run.options["batch_size"] if run else None
    if run and not listing:  # only now is its length known
        predicted = _predict(run, AdviceQuery(dataset_size=store.manifest.source_samples), strategy)
    store.outcome = BuildOutcome(built, time.monotonic() - started, predicted, batch_size)
    return store
