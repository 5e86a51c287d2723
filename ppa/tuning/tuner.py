"""Getting one rank its loader: by an earlier decision if that holds, and else by a new one."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ppa import machine
from ppa.building.store_folder import lock_for_build
from ppa.building.update import BuildOptions
from ppa.engine.document_groups import list_samples
from ppa.errors import Error, InputError, SampleError, StoreError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, Strategy
from ppa.pipeline.stream_source import StreamSource
from ppa.progress import Progress
from ppa.pytorch.opening import open_samples
from ppa.sources.listing import SourceListing
from ppa.stats import SINGLE_TIMING_MARGIN, Estimate
from ppa.tuning.collector import garbage_collection
from ppa.tuning.decisions import LoaderGain, TuningDecision, read_decisions, save_decision
from ppa.tuning.identity import DatasetIdentity, TuningConditions
from ppa.tuning.ranks import is_first_rank
from ppa.tuning.stand_in import StandIn
from ppa.tuning.stores import TunedStore, remove_scratch_in, room_in
from ppa.tuning.timing import LoaderTimer
from ppa.tuning.tuned_loader import TunedLoader
from ppa.units import format_size

if TYPE_CHECKING:
    from ppa.results.run import Run


@dataclass(frozen=True)
class TuneRequest:
    """The arguments of `ppa.tune`, parsed."""

    stand_in: StandIn
    convert: Callable[..., Pipeline]
    """Calls `ppa.from_torch` on the original, with any further arguments."""
    folder: Path
    storage_bytes: float | None
    budget_s: float
    show_progress: Callable[[], AbstractContextManager[Progress]]
    """For the one rank that is at work, so that the others draw no bars over its own."""


@dataclass(frozen=True)
class TuneOutcome:
    """The loader that `tune` has come to, and how."""

    loader: TunedLoader | None
    """None if the original is kept."""
    decision: TuningDecision | None = None
    """None if it did not come to one."""
    store: TunedStore | None = None
    action: Literal["reused", "built", "updated", "rebuilt"] = "reused"
    build_s: float = 0.0
    reason: str | None = None
    """Why the loader is not the one that the decision names, or why there is no decision."""
    kept: TunedStore | None = None
    """An earlier store that could not be replaced."""


@dataclass
class _WaitingNote(Progress):
    """A receiver that shows the first rank's note that it has to wait, and nothing else."""

    request: TuneRequest

    def note(self, message: str) -> None:
        if is_first_rank():
            with self.request.show_progress() as progress:
                progress.note(message)


class _WithoutNotes(Progress):
    """A receiver that shows only the bars, since `tune`'s three lines say what it has done."""

    def __init__(self, shown: Progress) -> None:
        vars(self).update(begin=shown.begin, describe=shown.describe, advance=shown.advance)


@contextlib.contextmanager
def _doubts_refused() -> Iterator[None]:
    """Have a store that only may be stale refused too, since a build can settle that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* may differ from its source", UserWarning)
        try:
            yield
        except UserWarning as doubt:
            raise StoreError(str(doubt)) from None


def first_sentence(error: BaseException) -> str:
    """An error's cause, without the remedy."""
    lines = (str(error) if isinstance(error, Error) else repr(error)).splitlines()
    return lines[0].split(". ")[0].rstrip(".") if lines else type(error).__name__


class Tuner:
    """Finds or makes the decision for one pipeline in the folder, and opens its loader."""

    def __init__(self, pipeline: Pipeline, request: TuneRequest) -> None:
        assert pipeline.origin is not None
        self._pipeline, self._request, self._progress = pipeline, request, Progress()
        self._folder, self._stand_in = request.folder, request.stand_in
        options = {
            "storage": request.storage_bytes,
            "demands": self._stand_in.demands,
            **self._stand_in.speed_options,
        }
        self._dataset = DatasetIdentity.of(pipeline, self._stand_in.is_stream)
        self._conditions = TuningConditions.of(pipeline.origin.loader, options)
        self._timer = LoaderTimer(pipeline, self._stand_in, request.budget_s)

    @property
    def mark(self) -> str:
        """What differs between ranks whose streams do."""
        return f"{self._dataset.contents} {self._source_mark}"

    def open(self, decision: TuningDecision | None, store: TunedStore | None) -> TunedLoader:
        """Open a loader, which keeps its store from being rebuilt."""
        loader = self._loader(self._stand_in, decision, store)
        if store:
            store.hold_for(loader)
        return loader

    def _loader(
        self, stand_in: StandIn, decision: TuningDecision | None, store: TunedStore | None
    ) -> TunedLoader:
        # Threads are not asked for, since a change to the dataset may yet rule them out.
        in_processes = decision and decision.strategy.executor == "processes"
        executor = "processes" if in_processes else None
        return TunedLoader(
            self._pipeline, store.path if store else None, stand_in, executor=executor
        )

    def _known(self) -> TuningDecision | None:
        decisions = read_decisions(self._folder)
        return next((it for it in decisions if it.is_for(self._dataset, self._conditions)), None)

    def _store_of(self, decision: TuningDecision | None) -> TunedStore | None:
        stores = TunedStore.all_in(self._folder)
        return next((it for it in stores if decision and it.path.name == decision.store), None)

    def _has_room_now(self, decision: TuningDecision) -> bool:
        """Whether a faster store that did not fit when the decision was made would fit today."""
        wanted = decision.wanted_bytes
        return wanted is not None and wanted <= room_in(self._folder, self._request.storage_bytes)

    def reuse(self) -> TuneOutcome | None:
        """The outcome of an earlier run, if it still holds. This takes no turn at the lock."""
        decision = self._known()
        if not decision or not decision.is_settled or self._has_room_now(decision):
            return None
        if not decision.needs_store:
            loader = None if decision.keeps_original else self.open(decision, None)
            return TuneOutcome(loader, decision)
        if store := self._store_of(decision):
            with contextlib.suppress(Error, OSError), _doubts_refused():
                loader = self.open(decision, store)
                if self._known() == decision:  # or a rebuild has begun before the store was held
                    return TuneOutcome(loader, decision, store)
        return None

    def run(self) -> TuneOutcome:
        """Reuse what is there, or else wait for a turn to profile and build."""
        while True:
            before = self._known()
            if outcome := self.reuse():
                return outcome
            if self._stand_in.options and not self._stand_in.is_stream:
                self.open(None, None).close()  # a bad one should fail now, and not after a build
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(lock_for_build(self._folder, _WaitingNote(self._request)))
                except OSError as error:  # such as somebody else's folder
                    return self._give_up(
                        Error(f"{self._folder} can't be written: {error.strerror}")
                    )
                if (now := self._known()) == before or not (now and now.is_settled):
                    return self._decide_or_give_up(now)

    def _decide_or_give_up(self, known: TuningDecision | None) -> TuneOutcome:
        try:
            with garbage_collection(enabled=True), self._request.show_progress() as shown:
                self._progress = _WithoutNotes(shown)
                return self._decide(known)
        except Exception as error:  # the script ran without ppa, and can still
            return self._give_up(error)

    def _give_up(self, error: Exception) -> TuneOutcome:
        if self._stand_in.demands and self._stand_in.is_stream:
            raise error
        loader = self.open(None, None) if self._stand_in.demands else None
        return TuneOutcome(loader, reason=f"tuning failed: {first_sentence(error)}")

    def _decide(self, known: TuningDecision | None) -> TuneOutcome:
        remove_scratch_in(self._folder)
        usable = self._usable_stores()
        idle = [store for store in self._earlier_stores(known) if store.is_idle]
        old = next((store for store in idle if store.can_be_made_again(self._listing)), None)
        room = room_in(self._folder, self._request.storage_bytes, old)
        decision = known or self._inherited()
        if not decision or self._has_room_now(decision) or not _fits(decision, room, usable):
            decision = self._new_decision(room, usable)
        try:
            outcome = self._carry_out(decision, usable, old)
        except Error as error:
            if not decision.needs_store:
                raise
            outcome = self._without_store(decision, error)
        if old and old.path.exists() and old != outcome.store and self._is_over_the_limit():
            old.remove()
        is_new = outcome.action == "built" and not old
        return replace(outcome, kept=idle[0] if is_new and idle else None)

    @functools.cached_property
    def _listing(self) -> SourceListing | None:
        return None if self._stand_in.is_stream else list_samples(self._pipeline)

    @property
    def _source_mark(self) -> str:
        source = self._pipeline.source
        if isinstance(source, StreamSource):
            return str(source.facts.head or self._dataset.contents)
        return "" if self._listing is None else self._listing.root

    def _is_over_the_limit(self) -> bool:
        limit = self._request.storage_bytes
        return (
            limit is not None
            and sum(it.total_bytes for it in TunedStore.all_in(self._folder)) > limit
        )

    def _usable_stores(self) -> dict[Strategy, TunedStore]:
        """The stores that are right for this dataset as they are, whatever they were built for."""
        usable = {}
        for store in TunedStore.all_in(self._folder):
            if not (manifest := store.manifest()):
                continue
            is_whole = self._stand_in.may_drop_bad_samples or not manifest.rejects
            if is_whole and (
                self._stand_in.is_stream or manifest.source_samples == self._dataset.samples
            ):
                with contextlib.suppress(Error, OSError), _doubts_refused():
                    open_samples(self._pipeline, store.path, verify=True)
                    usable[manifest.chosen_strategy().stored_as] = store
        return {} if self._is_over_the_limit() else usable

    def _earlier_stores(self, known: TuningDecision | None) -> list[TunedStore]:
        """The stores of what may be earlier versions of the dataset, the likeliest first.

        A dataset that has lost its store to another and is back was no earlier version of that one.
        It takes none, or the two would rebuild each other's for ever.
        """
        if known and known.lost_its_store:
            return []
        dataset = self._dataset
        decisions = [known] if known and self._store_of(known) else read_decisions(self._folder)
        decisions = [
            it
            for it in decisions
            if dataset.may_follow(it.dataset) and it.source_mark == self._source_mark
        ]
        decisions.sort(key=lambda it: abs(it.dataset.samples - dataset.samples))
        return list(dict.fromkeys(filter(None, map(self._store_of, decisions))))

    def _inherited(self) -> TuningDecision | None:
        """The decision for the same code on about as many samples. Those of a stream don't show."""
        for it in () if self._stand_in.is_stream else read_decisions(self._folder):
            if it.profiled.costs_alike(self._dataset) and it.conditions.is_like(self._conditions):
                return it.changed(dataset=self._dataset, store=None, lost_its_store=False)
        return None

    @functools.cached_property
    def _run(self) -> "Run":
        from ppa.tuning.choice import profile  # which loads DuckDB, as a second run need not

        return profile(self._pipeline, self._folder, self._request.budget_s, self._progress)

    def _new_decision(self, room: float, usable: dict[Strategy, TunedStore]) -> TuningDecision:
        from ppa.tuning.choice import choose, original_stage_shares

        choice = choose(self._run, room, usable)
        self._progress.begin("Timing your DataLoader")
        best, original = choice.best, self._timer.original()
        gain = LoaderGain(
            samples_per_s=best.samples_per_s,
            original_samples_per_s=original,
            ratio=Estimate.around(best.samples_per_s / original, SINGLE_TIMING_MARGIN),
            basis="predicted",
        )
        # Timing costs little where there is nothing to build, so then it has the last word.
        is_ready = best.split == NONE or best.strategy.stored_as in usable
        unswapped = functools.partial(self._request.convert, swap=False)
        shares = original_stage_shares(self._pipeline, self._run, unswapped, self._request.budget_s)
        return TuningDecision(
            dataset=self._dataset,
            profiled=self._dataset,
            conditions=self._conditions,
            stage_shares=shares,
            slowest_line=self._run.slowest_line,
            strategy=replace(best.strategy, workers=None),  # all of a rank's cores
            gain=gain,
            keeps_original=not (gain.is_enough or is_ready or self._stand_in.demands),
            bytes_per_sample=best.bytes_high / max(self._dataset.samples, 1),
            wanted_bytes=choice.wanted_bytes,
        )

    def _carry_out(
        self, decision: TuningDecision, usable: dict[Strategy, TunedStore], old: TunedStore | None
    ) -> TuneOutcome:
        """Build the decision's store if need be, and time its loader unless that has been done."""
        outcome = TuneOutcome(None)
        decision = decision.changed(is_settled=False, store=None, source_mark=self._source_mark)
        if decision.needs_store and (store := usable.get(decision.strategy.stored_as)):
            outcome = TuneOutcome(None, store=store)
        elif decision.needs_store:
            outcome = self._build(decision, old)
        store, decision = outcome.store, self._timed(decision, outcome.store)
        if decision.keeps_original and store and outcome.action != "reused":
            store.remove()
        name = store.path.name if store and decision.needs_store else None
        decision = decision.changed(store=name, is_settled=True, lost_its_store=False)
        loader = None if decision.keeps_original else self.open(decision, store)
        save_decision(self._folder, decision)
        return replace(outcome, loader=loader, decision=decision, store=store if name else None)

    def _timed(self, decision: TuningDecision, store: TunedStore | None) -> TuningDecision:
        if decision.keeps_original or decision.gain.basis == "measured":
            return decision
        open_loader = functools.partial(self._loader, self._stand_in.on_cpu(), decision, store)
        gain = self._timer.against_original(open_loader, self._progress)
        keeps_original = not (gain.is_enough or self._stand_in.demands)
        return decision.changed(gain=gain, keeps_original=keeps_original)

    def _claim_store(self, decision: TuningDecision, old: TunedStore | None) -> TunedStore:
        """Choose the folder to build in, and note that, so that a run which is killed finds it."""
        with old.without_readers() if old else contextlib.nullcontext(False) as is_idle:
            if not (old and is_idle):
                old = TunedStore.create_in(self._folder, self._dataset.name)
            claim = decision.changed(store=old.path.name, lost_its_store=False)
            save_decision(self._folder, claim, takes_store=True)
        return old

    def _build(self, decision: TuningDecision, old: TunedStore | None) -> TuneOutcome:
        store = self._claim_store(decision, old)
        before, started = store.manifest(), time.monotonic()
        options = BuildOptions(
            machine.usable_cpus(),
            self._stand_in.may_drop_bad_samples,
            self._stand_in.options.get("max_rejects"),
            allow_drop=True,  # the source has been found to hold any that would go
        )
        try:
            store.build(self._pipeline, decision.strategy, options, self._progress)
        except Error as error:
            if not isinstance(error, SampleError):  # the shards so far may have filled the disk
                (store.remove_unfinished if store.manifest() else store.remove)()
            raise
        if self._is_over_the_limit():
            size = format_size(store.total_bytes)
            store.remove()
            raise InputError(f"it came to {size}, which is more than `storage` leaves")
        after, build_s = store.manifest(), time.monotonic() - started
        if not before or not after:
            return TuneOutcome(None, store=store, action="built", build_s=build_s)
        kept = {*before.shards} & {*after.shards}
        return TuneOutcome(None, None, store, "updated" if kept else "rebuilt", build_s)

    def _without_store(self, decision: TuningDecision, error: Error) -> TuneOutcome:
        """Do without a store that can't be built. The next run tries again, if it may help."""
        is_lasting = isinstance(error, InputError) and not isinstance(error, StoreError)
        predicted = decision.gain.model_copy(update={"basis": "predicted"})
        decision = decision.changed(gain=predicted, store=None, obstacle=first_sentence(error))
        if not self._stand_in.is_stream:
            decision = decision.changed(strategy=Strategy.at(NONE), bytes_per_sample=0.0)
        elif self._stand_in.demands:
            raise error
        else:
            decision = decision.changed(keeps_original=True)
        if is_lasting:
            return self._carry_out(decision, {}, None)
        decision = self._timed(decision, None)
        return TuneOutcome(None if decision.keeps_original else self.open(decision, None), decision)


def _fits(decision: TuningDecision, room: float, usable: dict[Strategy, TunedStore]) -> bool:
    is_ready = not decision.needs_store or decision.strategy.stored_as in usable
    return is_ready or decision.bytes_per_sample * decision.dataset.samples <= room
