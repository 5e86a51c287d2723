"""A build from start to end: settle the strategy, publish the store, and see how it did."""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ppa import flags, machine
from ppa.advice.advice import advise, candidate_search
from ppa.advice.candidate import Candidate
from ppa.advice.query import AdviceQuery
from ppa.building.staleness import refresh_code_fingerprints
from ppa.building.update import StoreUpdate
from ppa.errors import Error, InputError, StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import splits_of
from ppa.pipeline.strategy import NONE, ORIGINAL, Strategy, parse_shares
from ppa.profiling.store_timing import BuildOutcome, BuiltStore, measure_loading_rate
from ppa.progress import Progress
from ppa.results.database import LOCK_TIMEOUT_S, database_path
from ppa.results.run import Run, find_run
from ppa.sources.dispatch import list_source
from ppa.storage.locations import Location, Url
from ppa.store.manifest import Manifest
from ppa.units import parse_size


@dataclass(frozen=True)
class StrategyRequest:
    """What `build` is told of the strategy."""

    strategy: Candidate | Strategy | None
    split: str | Mapping[str, float] | None
    codec: str | None
    shard_size: flags.Quantity | None
    shuffle: str | None
    rewrites: str | None

    def settled(self, pipeline: Pipeline, advised: Strategy | None, folder: Location) -> Strategy:
        chosen = getattr(self.strategy, "strategy", self.strategy) or advised
        if self.strategy is not None and self.split is not None:
            raise InputError("give build a strategy or a split, not both.")
        if self.rewrites and self.split is None:
            raise InputError("a rewrite belongs to a split. Give --split too.")
        if self.split is not None:
            chosen = Strategy(
                parse_shares(self.split, [split.name for split in splits_of(pipeline)]),
                rewrites=self.rewrites or "",
            )
            with contextlib.suppress(
                StoreError
            ):  # a store that is there keeps its way of being read
                if (old := Manifest.read(folder).chosen_strategy()).shares == chosen.shares:
                    chosen = replace(
                        chosen, shuffle=old.shuffle, workers=old.workers, executor=old.executor
                    )
        if not isinstance(chosen, Strategy):
            raise InputError(f"strategy takes a candidate such as advice.best, not {chosen!r:.80}.")
        if chosen.split == ORIGINAL:  # the nearest that a store comes to it
            chosen = Strategy.at(NONE)
        size = (
            flags.parse_optional("--shard-size", parse_size, self.shard_size) or chosen.shard_bytes
        )
        codec, shuffle = self.codec or chosen.codec, self.shuffle or chosen.shuffle
        return replace(chosen, codec=codec, shuffle=shuffle, shard_bytes=max(1, round(size)))


def _predict(run: Run, question: AdviceQuery, strategy: Strategy) -> Candidate | None:
    search = candidate_search(run, question)
    costs = {
        cost.split: cost
        for cost in search.preferred
        if cost.rewrites == strategy.rewrites and (cost.in_source or cost.codec == strategy.codec)
    }
    if not all(split in costs and costs[split].is_timed for split, _ in strategy.shares):
        return None
    return search.best_of([(costs[split], share) for split, share in strategy.shares])


def build(
    pipeline: Pipeline, folder: Location, wish: StrategyRequest, db: str | os.PathLike[str] | None,
    progress: Progress, *, workers: flags.Quantity | None, skip_bad: bool,
    max_rejects: flags.Quantity | None, allow_frozen: bool, overwrite: bool, allow_drop: bool,
    ray: str | None,
) -> BuiltStore:  # fmt: skip
    started, run = time.monotonic(), None
    if isinstance(folder, Url):
        folder.refuse_if_read_only("--out")
    needs_advice = wish.strategy is None and wish.split is None and not wish.rewrites
    try:
        patience_s = LOCK_TIMEOUT_S if needs_advice else 0.2
        run = find_run(database_path(db), fingerprint=pipeline.fingerprint(), patience_s=patience_s)
    except Error as error:
        if needs_advice:
            raise InputError(f"no --split was given, and {error}") from None

    progress.begin("Listing the source")
    refresh_code_fingerprints(pipeline)
    listing = list_source(pipeline).stamped_for(None)
    for note in listing.notes:
        progress.note(note)
    question = AdviceQuery(dataset_size=len(listing))
    advised = (run.advised or advise(run, question).best.strategy) if run and needs_advice else None
    strategy = wish.settled(pipeline, advised, folder)
    if run and advised:
        progress.note(f"Building {strategy.strategy_id}, as run {run.run_id} recommends.")
    predicted = _predict(run, question, strategy) if run else None
    if predicted and strategy.executor is None:
        strategy = replace(strategy, executor=predicted.executor)

    built = StoreUpdate(
        pipeline, listing, folder, strategy,
        machine.usable_cpus() if workers is None else flags.parse_count("--workers", workers), progress,
        flags.parse_reject_limit("--max-rejects", max_rejects, len(listing)) if skip_bad else None,
        allow_frozen, overwrite, allow_drop, ray=ray,
    ).publish()  # fmt: skip
    store = BuiltStore(folder)
    store.outcome = BuildOutcome(built, time.monotonic() - started, predicted)
    if run and predicted and built:
        progress.begin("Timing the store")
        rate = measure_loading_rate(pipeline, store, predicted, run.options["batch_size"])
        store.outcome = replace(store.outcome, samples_per_s=rate)
    return store
