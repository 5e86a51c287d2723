"""From source samples to shards. Where the cuts fall depends on no timing and on no machine."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ppa.building.input_table import input_table, write_inputs
from ppa.building.offline import EncodedChunk, OfflineRun
from ppa.engine.draws import UInt64s
from ppa.engine.sample_index import SampleIndex
from ppa.errors import Error, SampleError
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.splits import Split
from ppa.pipeline.strategy import Strategy
from ppa.progress import Progress
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.store.writer import KEY_COLUMN, MAX_SHARD_ROWS, STAMP_COLUMN, write_shards
from ppa.units import format_count

PILOT_SAMPLES = 16
"""They go first, one by one, and their sizes settle the cuts."""
_CHUNK_BYTES, _MAX_CHUNK_SAMPLES = 4 * 2**20, 1024
_MAX_SHARD_GROWTH = 2
"""A shard that reaches so many times the wanted size is cut again."""


@dataclass
class BuildTally:
    max_rejects: int | None
    """None stops at the first bad sample."""
    progress: Progress = field(default_factory=Progress)
    built: int = 0
    """How many source samples went through the stages."""
    rejects: dict[int, SampleError] = field(default_factory=dict)
    inputs: list[pa.Table] = field(default_factory=list)
    """The files that users' code opened."""

    def add(self, samples: int, failures: Mapping[int, SampleError]) -> None:
        for position, error in failures.items():
            if self.max_rejects is None:
                raise error
            self.rejects[position] = error
            if len(self.rejects) > self.max_rejects:
                raise Error(
                    f"more than {format_count(self.max_rejects, 'sample')} failed, so something "
                    "may be wrong with them all. If not, raise --max-rejects. The last was "
                    f"{error.sample}: {error.stage} failed: {error.reason}."
                )
        self.built += samples
        self.progress.advance(samples)


@dataclass(frozen=True)
class ShardPlan:
    """The source samples that are meant for one shard."""

    positions: Positions
    cuts: Positions
    """Where each chunk but the first starts. A chunk becomes a record batch."""

    def chunks(self) -> list[Positions]:
        return np.split(self.positions, self.cuts)


def plan_shards(
    positions: Positions, pilot: Sequence[EncodedChunk], shard_bytes: int
) -> list[ShardPlan]:
    stored = np.mean([done.bytes_stored for done in pilot]) + 1
    read = np.mean([done.bytes_read for done in pilot]) + 1
    rows = max(sum(len(done.positions) for done in pilot) / len(pilot), 1)
    per_shard = max(int(min(shard_bytes / stored, MAX_SHARD_ROWS / rows)), 1)
    limits = (_CHUNK_BYTES / stored, 4 * _CHUNK_BYTES / read, len(positions) / 128)
    per_chunk = int(np.clip(min(limits), 1, _MAX_CHUNK_SAMPLES))

    def lot(first: int) -> ShardPlan:
        own = positions[first : first + per_shard]
        alone = min(max(len(pilot) - first, 0), len(own))
        return ShardPlan(own, np.r_[:alone, alone : len(own) : per_chunk][1:])

    return list(map(lot, range(0, len(positions), per_shard)))


@dataclass(frozen=True)
class ShardBuilder:
    """All that it takes to write one part's shards."""

    pipeline: Pipeline
    listing: SourceListing
    stamps: UInt64s
    split: Split
    strategy: Strategy
    about: Mapping[str, str]
    folder: Location
    notes_inputs: bool

    def offline(self, workers: int) -> OfflineRun:
        sample_index = SampleIndex.from_source(self.pipeline, self.listing)
        codec = self.strategy.codec
        return OfflineRun(
            self.pipeline, sample_index, self.split, codec, workers, self.notes_inputs
        )

    def write(
        self, lots: Sequence[ShardPlan], pilot: Sequence[EncodedChunk], tally: BuildTally, workers: int,
        in_processes: bool,
    ) -> list[Location]:  # fmt: skip
        """`pilot` is what the first chunks gave, if they have been run already."""
        chunks = itertools.chain.from_iterable(lot.chunks() for lot in lots)
        rest = self.offline(workers).map(itertools.islice(chunks, len(pilot), None), in_processes)
        recorded = len(tally.inputs)

        def record_inputs() -> None:
            """Ahead of each shard, so that a build which resumes can tell whether it is right."""
            nonlocal recorded
            if fresh := tally.inputs[recorded:]:
                tally.inputs[recorded:] = [table := pa.concat_tables(fresh).combine_chunks()]
                write_inputs(self.folder, table, finished=False)
                recorded += 1

        with contextlib.closing(rest):
            made = itertools.chain(pilot, rest)
            runs = (self._batches(itertools.islice(made, len(it.cuts) + 1), tally) for it in lots)
            most_bytes = _MAX_SHARD_GROWTH * self.strategy.shard_bytes
            return write_shards(self.folder, runs, most_bytes, self.about, record_inputs)

    def _batches(
        self, chunks: Iterator[EncodedChunk], tally: BuildTally
    ) -> Iterator[pa.RecordBatch]:
        for done in chunks:
            tally.add(done.samples, done.failures)
            if done.inputs:
                tally.inputs.append(input_table(done.inputs))
            if done.batch is not None:
                keys = self.listing.catalog.keys.take(done.positions)
                stamps = pa.array(self.stamps[done.positions])
                yield done.batch.add_column(0, KEY_COLUMN, keys).add_column(2, STAMP_COLUMN, stamps)
