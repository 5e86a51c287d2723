"""Running trials on a sample of the source: their workspace, scratch stores and process."""

import contextlib
import itertools
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppa.engine.stage_profile import StageProfile, profile_stages
from ppa.errors import SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.strategy import NONE, ORIGINAL, Strategy
from ppa.profiling import remote_probes, scratch
from ppa.profiling.options import ProfileOptions
from ppa.profiling.process import MeasuringProcess
from ppa.profiling.scratch import ScratchStore
from ppa.profiling.trial import Trial, TrialConfig, run_trial, trial_length
from ppa.results.records import TrialRecord
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location, storage_path

STOLEN_SHARE = 0.1
"""A trial that loses more of its CPU time to a hypervisor says little about its strategy."""

_SLOWEST_THREADS_BATCH_S, _SLOWEST_PROCESS_BATCH_S = 0.15, 0.06  # processes need more batches
_LARGEST_BATCH = 96 * 2**20
_DISK_SHARE = 0.8
"""Scratch stores take at most this share of the space that is free."""


@dataclass(frozen=True)
class ProfiledSample:
    """The source samples that a profile works on, without those on which a stage failed."""

    original: SourceListing
    local: SourceListing
    """The same samples, or a copy of them if they are on a server. Warm trials read these."""
    outputs_per_sample: float = 1.0
    failures: Sequence[SampleError] = ()

    @property
    def outputs(self) -> float:
        """How many samples the pipeline makes of them, after filters and expansions."""
        return len(self.local) * self.outputs_per_sample


@dataclass(frozen=True)
class ProfileWorkspace:
    """The scratch folders of a pipeline's profile, and the process that does its measuring."""

    pipeline: Pipeline
    folder: Path
    cold: Location
    """Where the stores of cold trials lie: that folder, or the URL that was named for them."""
    process: MeasuringProcess

    def free_bytes(self) -> int:
        """How much more may be written to the folder."""
        return int(_DISK_SHARE * shutil.disk_usage(self.folder).free)

    def profile_sample(
        self, sample: SourceListing, **options: Any
    ) -> tuple[ProfiledSample, StageProfile]:
        """Measure each stage on the sample. `options` are those of `profile_stages`."""
        local = sample
        if sample.is_remote:  # warm trials need it where the page cache can hold it
            local = self.process.call(remote_probes.download_sample, sample, self.folder)
        stages = self.process.call(profile_stages, self.pipeline, local, **options)
        good = stages.good_part(sample), stages.good_part(local)
        return ProfiledSample(*good, stages.outputs_per_sample, stages.failures), stages


@contextlib.contextmanager
def open_workspace(parent: str, pipeline: Pipeline) -> Iterator[ProfileWorkspace]:
    """Make a workspace in `parent`. Its process ends before its folders go, so nothing is left."""
    with contextlib.ExitStack() as stack:
        folder = cold = stack.enter_context(scratch.scratch_folder(parent))
        if storage_path(cold).is_remote:  # warm trials need a page cache
            folder = stack.enter_context(scratch.scratch_folder(tempfile.gettempdir()))
        process = stack.enter_context(contextlib.closing(MeasuringProcess(pipeline)))
        yield ProfileWorkspace(pipeline, Path(str(folder)), cold, process)


def _stored_as(strategy: Strategy) -> Strategy:
    return Strategy.at(NONE) if strategy.split == ORIGINAL else strategy.stored_as


class TrialRunner:
    """Builds the scratch stores that trials read, and times trials in the measuring process."""

    def __init__(
        self,
        space: ProfileWorkspace,
        sample: ProfiledSample,
        options: ProfileOptions,
        seconds: float,
    ) -> None:
        """Each trial's steady state is timed for at least `seconds`."""
        self._space, self._process = space, space.process
        self._sample, self._options, self._seconds = sample, options, seconds
        self._built: dict[Strategy, ScratchStore] = {}
        self._copies: dict[Strategy, int] = {}
        self._batch_sizes: dict[TrialConfig, int] = {}
        self._first_sizes: dict[Strategy, int] = {}
        self._numbers = itertools.count()

    def batch_size(self, config: TrialConfig, rate: float, sample_bytes: float = 1) -> int:
        """Settle a trial's batch size. Slow or large batches are made smaller, to save time."""
        threads = config.executor == "threads"
        slowest_s = _SLOWEST_THREADS_BATCH_S if threads else _SLOWEST_PROCESS_BATCH_S
        asked, most = self._options.batch_size, min(rate * slowest_s, _LARGEST_BATCH / sample_bytes)
        size = asked if asked <= most else 2 ** int(math.log2(max(most, 2)))
        # A sample may cost less in a smaller batch, which would pass for an effect of the workers.
        first = self._first_sizes.setdefault(replace(config.strategy, workers=1), size)
        size = first if first <= 2 * size else size
        return self._batch_sizes.setdefault(config, min(size, asked))

    def is_built(self, strategy: Strategy) -> bool:
        return _stored_as(strategy) in self._built

    def build(self, strategy: Strategy) -> ScratchStore:
        """The strategy's scratch store, which is built on first use."""
        stored = _stored_as(strategy)
        if stored not in self._built:
            path = self._space.folder / f"store-{len(self._built)}"
            pipeline, sample, cores = self._space.pipeline, self._sample.local, self._options.cores
            self._built[stored] = self._process.call(
                scratch.build_scratch_store, pipeline, sample, stored, path, cores
            )
        return self._built[stored]

    def prepare(self, config: TrialConfig, rate: float) -> bool:
        """Make what the trial reads, given its likely rate. False if the disk has no room."""
        built, stored = self.build(config.strategy), _stored_as(config.strategy)
        if config.cache != "cold" or not built.bytes_total:
            return True
        at_url = storage_path(self._space.cold).is_remote
        length = self._process.call(trial_length, self._trial(config, built.path, 0), at_url)
        have = self._copies.get(stored, 0)
        if have * built.rows >= length.rows():
            return True
        wanted = length.rows(timed=rate * built.rows / self._sample.outputs * self._seconds / 2)
        room = sys.maxsize if at_url else have + self._space.free_bytes() // built.bytes_total
        room = sys.maxsize if room and scratch.has_paged_values(built.path) else room
        if (copies := min(math.ceil(wanted / built.rows), room)) * built.rows < length.rows():
            return False
        self._process.call(scratch.replicate_store, built.path, self._replica(built), copies)
        self._copies[stored] = copies
        return True

    def new_round(self) -> None:
        """Start the next trial in a new process, as a memory layout biases all of one's timings."""
        self._process.close()

    def time(
        self, config: TrialConfig, round_: int, tries: int = 3, **extras: Any
    ) -> list[TrialRecord]:
        """Time a trial that has been prepared, and again while a hypervisor takes its CPUs away.

        The least disturbed try comes last, and the others are marked. `extras` ask the first try
        for further timings, as `time_storage` and `time_gil` do in `Trial`.
        """
        built = self.build(config.strategy)
        path = self._replica(built) if config.cache == "cold" and built.bytes_total else built.path
        trial, records = self._trial(config, path, round_), list[TrialRecord]()
        while not records or (records[-1].stolen_share > STOLEN_SHARE and len(records) < tries):
            numbered = replace(trial, number=next(self._numbers), **({} if records else extras))
            records.append(self._process.call(run_trial, numbered))
        *others, kept = sorted(records, key=lambda record: -record.stolen_share)
        kept = replace(kept, storage_per_s=records[0].storage_per_s, gil_us=records[0].gil_us)
        return [*(replace(record, disturbed=True) for record in others), kept]

    def _replica(self, built: ScratchStore) -> Location:
        return self._space.cold / f"{built.path.name}.cold"

    def _trial(self, config: TrialConfig, path: Location, round_: int) -> Trial:
        sample = self._sample.original if config.cache == "cold" else self._sample.local
        size, seed = self._batch_sizes.get(config, self._options.batch_size), self._options.seed
        trial = Trial(self._space.pipeline, sample, path, config, size, self._seconds, seed, round_)
        rows = self.build(config.strategy).rows
        return replace(trial, outputs_per_row=self._sample.outputs / rows)
