"""A sample of the source, its scratch stores, and the process that times them."""

import contextlib
import itertools
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL, Strategy
from ppa.profiling import remote_probes, scratch
from ppa.profiling.process import MeasuringProcess
from ppa.profiling.scratch import ScratchStore
from ppa.profiling.trial import Trial, TrialConfig, run_trial, trial_length
from ppa.results.records import TrialRecord
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, Url, is_url

STOLEN_SHARE = 0.1
"""A trial that loses more of its CPU time to a hypervisor says little about its strategy."""

_SLOWEST_BATCH_S = {True: 0.15, False: 0.06}
"""For threads, and for processes, which need more batches for a trial."""
_LARGEST_BATCH = 96 * 2**20

_DISK_SHARE = 0.8
"""Scratch stores take at most this share of the space that is free."""


@dataclass(frozen=True)
class ProfileWorkspace:
    folder: Path
    cold: Location
    """Where the stores of cold trials lie: that folder, or the URL that was named for them."""
    process: MeasuringProcess

    def near(self, sample: SourceListing) -> SourceListing:
        """The sample where the page cache can hold it."""
        return (
            self.process.call(remote_probes.copied, sample, self.folder)
            if sample.is_remote
            else sample
        )


@contextlib.contextmanager
def open_workspace(parent: str, pipeline: Pipeline) -> Iterator[ProfileWorkspace]:
    """The measuring process ends first, so nothing is left."""
    with contextlib.ExitStack() as stack:
        cold = stack.enter_context(scratch.scratch_prefix(Url(parent))) if is_url(parent) else None
        folder = stack.enter_context(
            scratch.scratch_folder(tempfile.gettempdir() if cold else parent)
        )
        yield ProfileWorkspace(
            folder,
            cold or folder,
            stack.enter_context(contextlib.closing(MeasuringProcess(pipeline))),
        )


def free_bytes(folder: Path) -> int:
    return int(_DISK_SHARE * shutil.disk_usage(folder).free)


def _stored_as(strategy: Strategy) -> Strategy:
    return Strategy.at(NONE) if strategy.split == ORIGINAL else strategy.stored_as


class TrialRunner:
    def __init__(
        self, pipeline: Pipeline, sample: SourceListing, near: SourceListing, space: ProfileWorkspace, *,
        cores: int, batch_size: int, trial_s: float, seed: int = 0, outputs_per_sample: float = 1,
    ) -> None:  # fmt: skip
        """Only cold trials read `sample`. All else reads `near`, which may be a copy of it."""
        self._pipeline, self._sample, self._near = pipeline, sample, near
        self._folder, self._cold, self._process = space.folder, space.cold, space.process
        self._cores, self._batch_size, self._trial_s, self._seed = cores, batch_size, trial_s, seed
        self._built: dict[Strategy, ScratchStore] = {}
        self._copies: dict[Strategy, int] = {}
        self._numbers, self._outputs = itertools.count(), outputs_per_sample * len(sample)
        self._batch_sizes: dict[TrialConfig, int] = {}

    def batch_size(self, cell: TrialConfig, rate: float, sample_bytes: float = 1) -> int:
        """Slow or large batches are made smaller: that gives the same rate, sooner."""
        most = min(
            rate * _SLOWEST_BATCH_S[cell.executor == "threads"], _LARGEST_BATCH / sample_bytes
        )
        size = self._batch_size if self._batch_size <= most else 2 ** int(math.log2(max(most, 2)))
        return self._batch_sizes.setdefault(cell, min(size, self._batch_size))

    def is_built(self, strategy: Strategy) -> bool:
        return _stored_as(strategy) in self._built

    def build(self, strategy: Strategy) -> ScratchStore:
        stored = _stored_as(strategy)
        if stored not in self._built:
            path = self._folder / f"store-{len(self._built)}"
            self._built[stored] = self._process.call(
                scratch.build_scratch_store, self._pipeline, self._near, stored, path, self._cores
            )
        return self._built[stored]

    def prepare(self, cell: TrialConfig, rate: float) -> bool:
        """Make what the cell reads, given its likely rate. False if the disk has no room."""
        built, stored = self.build(cell.strategy), _stored_as(cell.strategy)
        if cell.cache != "cold" or not built.bytes_total:
            return True
        at_url = isinstance(self._cold, Url)
        shape = self._process.call(trial_length, self._trial(cell, built.path, 0), at_url)
        have = self._copies.get(stored, 0)
        if have * built.rows >= shape.rows():
            return True
        wanted = shape.rows(timed=rate * built.rows / self._outputs * self._trial_s / 2)
        room = sys.maxsize if at_url else have + free_bytes(self._folder) // built.bytes_total
        if (copies := min(math.ceil(wanted / built.rows), room)) * built.rows < shape.rows():
            return False
        self._process.call(scratch.replicate_store, built.path, self._replica(built), copies)
        self._copies[stored] = copies
        return True

    def new_round(self) -> None:
        """Timings from one process share its luck with memory, so each round gets a new one."""
        self._process.close()

    def time(
        self,
        cell: TrialConfig,
        round_: int,
        *,
        storage: bool = False,
        gil: bool = False,
        tries: int = 3,
    ) -> list[TrialRecord]:
        """Time a cell that has been prepared, and again while a hypervisor takes its CPUs away.

        The least disturbed try comes last, and the others are marked.
        """
        built = self.build(cell.strategy)
        path = self._replica(built) if cell.cache == "cold" and built.bytes_total else built.path
        trial = replace(self._trial(cell, path, round_), time_storage=storage, time_gil=gil)
        records = [self._process.call(run_trial, replace(trial, number=next(self._numbers)))]
        while records[-1].stolen_share > STOLEN_SHARE and len(records) < tries:
            again = replace(trial, number=next(self._numbers), time_storage=False, time_gil=False)
            records.append(self._process.call(run_trial, again))
        *others, kept = sorted(records, key=lambda record: -record.stolen_share)
        kept = replace(kept, storage_per_s=records[0].storage_per_s, gil_us=records[0].gil_us)
        return [*(replace(record, disturbed=True) for record in others), kept]

    def _replica(self, built: ScratchStore) -> Location:
        return self._cold / f"{built.path.name}.cold"

    def _trial(self, cell: TrialConfig, store: Location, round_: int) -> Trial:
        sample = self._sample if cell.cache == "cold" else self._near
        size = self._batch_sizes.get(cell, self._batch_size)
        return Trial(
            self._pipeline, sample, store, cell, size, self._trial_s, self._seed, round_,
            outputs_per_row=self._outputs / self.build(cell.strategy).rows,
        )  # fmt: skip
