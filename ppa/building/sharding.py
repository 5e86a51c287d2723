"""Dividing source samples among shards, and writing those. No cut depends on timing or machine."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ppa.building import input_table
from ppa.building.offline import EncodedChunk, Failures, OfflineRun
from ppa.building.shard_reuse import INCOMPLETE
from ppa.engine.draws import UInt64s
from ppa.errors import Error
from ppa.progress import Progress
from ppa.sources.catalog import Positions
from ppa.sources.listing import SourceListing
from ppa.storage.locations import Location
from ppa.store.writer import KEY_COLUMN, MAX_SHARD_ROWS, STAMP_COLUMN, write_shards
from ppa.units import format_count

PILOT_SAMPLES = 16
"""How many samples are built first, one by one. Their sizes decide how many a shard gets."""
_CHUNK_BYTES, _MAX_CHUNK_SAMPLES = 4 * 2**20, 1024
_MAX_SHARD_GROWTH = 2
"""A shard that reaches so many times the wanted size is cut again."""


@dataclass
class BuildTally:
    """A build's running totals: the samples built and rejected, and the files opened for them."""

    max_rejects: int | None = None
    """None stops at the first bad sample."""
    progress: Progress = field(default_factory=Progress)
    built: int = 0
    rejects: Failures = field(default_factory=dict)
    inputs: list[pa.Table] = field(default_factory=list)

    def add(self, samples: int, failures: Failures) -> None:
        """Count source samples that went through the stages. Raises if too many have failed."""
        for sample, error in failures.items():
            if self.max_rejects is None:
                raise error
            self.rejects[sample] = error
            if len(self.rejects) > self.max_rejects:
                raise Error(
                    f"more than {format_count(self.max_rejects, 'sample')} failed, so something "
                    "may be wrong with them all. If not, raise --max-rejects. The last was "
                    f"{error.sample}: {error.stage} failed: {error.reason}."
                )
        self.built += samples
        self.progress.advance(samples)


class ShardPlan(NamedTuple):
    """The source samples that are meant for one shard, cut into chunks: its record batches."""

    positions: Positions
    cuts: Positions
    """Where each chunk but the first starts."""


def plan_shards(
    positions: Positions, pilot: list[EncodedChunk], shard_bytes: int
) -> list[ShardPlan]:
    """Divide the samples among shards, by the sizes of the first few, which `pilot` holds."""
    stored = np.mean([chunk.bytes_stored for chunk in pilot]) + 1
    read = np.mean([chunk.bytes_read for chunk in pilot]) + 1
    rows = max(sum(len(chunk.positions) for chunk in pilot) / len(pilot), 1)
    per_shard = max(int(min(shard_bytes / stored, MAX_SHARD_ROWS / rows)), 1)
    limits = (_CHUNK_BYTES / stored, 4 * _CHUNK_BYTES / read, len(positions) / 128)
    per_chunk, plans = int(np.clip(min(limits), 1, _MAX_CHUNK_SAMPLES)), []
    for first in range(0, len(positions), per_shard):
        own = positions[first : first + per_shard]
        pilots = min(max(len(pilot) - first, 0), len(own))  # each is a chunk of its own
        plans.append(ShardPlan(own, np.r_[:pilots, pilots : len(own) : per_chunk][1:]))
    return plans


@dataclass(frozen=True)
class ShardBuilder:
    """Runs one split's offline stages on source samples, and writes their output as shards."""

    offline: OfflineRun
    stamps: UInt64s
    folder: Location
    metadata: Mapping[str, str]
    shard_bytes: int

    def on(self, listing: SourceListing, stamps: UInt64s) -> Self:
        """A builder of other samples, which uses one worker."""
        offline = replace(self.offline, listing=listing, workers=1)
        return replace(self, offline=offline, stamps=stamps)

    def write(
        self,
        plans: Sequence[ShardPlan],
        tally: BuildTally,
        pilot: Sequence[EncodedChunk] = (),
        in_processes: bool = False,
    ) -> list[Location]:
        """Write the planned shards. `pilot` is the first chunks, if they have been run already."""
        chunks = (chunk for plan in plans for chunk in np.split(plan.positions, plan.cuts))
        rest = self.offline.map(itertools.islice(chunks, len(pilot), None), in_processes)
        recorded = len(tally.inputs)

        def record_inputs() -> None:
            """Ahead of each shard, so that a build which resumes can tell whether it is right."""
            nonlocal recorded
            if fresh := tally.inputs[recorded:]:
                tally.inputs[recorded:] = [table := pa.concat_tables(fresh).combine_chunks()]
                input_table.write(self.folder, table, finished=False)
                recorded += 1

        with contextlib.closing(rest):
            made = itertools.chain(pilot, rest)
            runs = (self._batches(itertools.islice(made, len(it.cuts) + 1), tally) for it in plans)
            max_bytes = _MAX_SHARD_GROWTH * self.shard_bytes
            return write_shards(self.folder, runs, max_bytes, self.metadata, record_inputs)

    def _batches(self, run: Iterator[EncodedChunk], tally: BuildTally) -> Iterator[pa.RecordBatch]:
        for chunk in run:
            tally.add(chunk.samples, chunk.failures)
            if chunk.inputs:
                tally.inputs.append(input_table.from_files(chunk.inputs))
            if chunk.batch is not None:
                keys = self.offline.listing.catalog.keys.take(chunk.positions)
                if incomplete := {it for it, _ in chunk.failures} & set(chunk.positions):
                    marks = [INCOMPLETE if it in incomplete else "" for it in chunk.positions]
                    nothing = pa.scalar("", keys.type)
                    keys = pc.binary_join_element_wise(keys, pa.array(marks, keys.type), nothing)
                batch = chunk.batch.add_column(0, KEY_COLUMN, keys)
                yield batch.add_column(2, STAMP_COLUMN, pa.array(self.stamps[chunk.positions]))
