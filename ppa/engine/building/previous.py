"""What a folder holds from earlier builds, and how much of it is still right."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ppa.engine.building import folder as folders
from ppa.engine.building.file_states import Verdict
from ppa.engine.building.inputs import (
    SHARED,
    InputChanges,
    merged,
    newly_held,
    read_inputs,
    recorded_inputs,
)
from ppa.engine.building.losses import MAX_SHARE
from ppa.engine.building.offline import Offline
from ppa.engine.building.recompute import Recomputer, safely
from ppa.engine.building.reuse import Stamps
from ppa.engine.staleness import library_changes
from ppa.engine.supply import Supply, find_ids
from ppa.errors import StoreError
from ppa.remote.url import Location
from ppa.shards import durable
from ppa.shards.manifest import Manifest
from ppa.shards.rows import mapped
from ppa.shards.writer import STAMP
from ppa.sources.catalog import Positions
from ppa.sources.listing import Listing
from ppa.spec.pipeline import Pipeline
from ppa.spec.splits import Split


@dataclass
class Usable:
    """Shards that a build may keep rows of."""

    shards: list[Location] = field(default_factory=list)
    inputs: list[pa.Table] = field(default_factory=list)
    """The unchanged files that were opened for them."""
    outdated: Positions = field(default_factory=lambda: np.arange(0))
    """The source samples whose rows must not be kept, since a file that they opened has changed."""
    change: str | None = None
    """Why some samples or all have to be built again, although the listing doesn't show it."""
    unexplained: bool = False
    """Whether no record would show the change, so that unfinished shards can't be judged."""

    def __add__(self, other: "Usable") -> "Usable":
        outdated = np.union1d(self.outdated, other.outdated)
        return Usable(self.shards + other.shards, self.inputs + other.inputs, outdated, self.change)


@dataclass(frozen=True)
class Previous:
    """Judges earlier shards for a pipeline that has its strategy's rewrites."""

    pipeline: Pipeline
    listing: Listing
    folder: Location
    split: Split
    """The one with the most offline stages."""

    def of_store(self, old: Manifest, spoilt: Collection[str], allow_drop: bool) -> Usable:
        """`spoilt` names the store's files that are known to be damaged."""
        if change := library_changes(old):
            return Usable(change=change)
        shards = [self.folder / it.name for it in old.shards if it.name not in spoilt]
        usable = Usable(shards)
        if self.pipeline.runs_users_code(stop=self.split.offline_stages):
            if old.inputs and old.inputs.name in spoilt:
                return Usable(change="its table of inputs is damaged")
            table = recorded_inputs(self.folder, old, self.pipeline)
            if path := newly_held(table, self.pipeline, old):
                return Usable(change=f"your code now holds {path} open", unexplained=True)
            usable = self._judged(shards, changes := InputChanges.of(table))
            if not allow_drop:
                self._refuse_if_gone(changes)
        if usable.shards and old.index.name not in spoilt:
            stale = functools.partial(self._recomputed, old, spoilt, usable.outdated)
            if key := safely(stale, self.pipeline, old):
                return Usable(change=f"{key} now comes out otherwise", unexplained=True)
        return usable

    def of_unfinished(self, shards: list[Location], listed: Collection[str]) -> Usable:
        """For shards that no manifest lists, by the tables of inputs that none lists."""
        tables = [path for path in folders.inputs_in(self.folder) if path.name not in listed]
        if not (shards and all(map(durable.is_intact, tables))):
            return Usable()
        return self._judged(shards, InputChanges.of(merged(list(map(read_inputs, tables)))))

    def _places(self, samples: Sequence[int]) -> Positions:
        ids = self.listing.catalog.ids
        return find_ids(np.array(samples, np.uint64), ids, np.argsort(ids))

    def _judged(self, shards: list[Location], changes: InputChanges) -> Usable:
        """It also takes out of `changes` the files that have gone together with their samples."""
        places = self._places([it.sample for it, _ in changes.changed])
        changes.changed = [
            (it, verdict)
            for (it, verdict), place in zip(changes.changed, places, strict=True)
            if place >= 0 or it.sample == SHARED or verdict is not Verdict.MISSING
        ]
        if not changes.changed:
            return Usable(shards, changes.unchanged)
        places = self._places([it.sample for it, _ in changes.changed])
        few = 2 * len(np.unique(places)) <= len(self.listing)  # or the test below costs more
        if (places >= 0).all() and few and self._reopen(places, changes):
            return Usable(shards, changes.unchanged, np.unique(places), str(changes))
        return Usable(change=str(changes))

    def _reopen(self, places: Positions, changes: InputChanges) -> bool:
        """Whether these samples open their changed files again when they run a second time.

        If not, the code keeps what it read, and may have used that for any other sample.
        """
        supply = Supply.from_source(self.pipeline, self.listing)
        offline = Offline(self.pipeline, supply, self.split, "none", 1, notes_inputs=True)
        twice = np.unique(places).repeat(2)[:, None]
        with contextlib.closing(offline.map(twice, processes=True, refuses_draws=False)) as runs:
            again = {it.state.path for n, done in enumerate(runs) if n % 2 for it in done.inputs}
        return all(it.state.path in again for it, _ in changes.changed)

    def _refuse_if_gone(self, changes: InputChanges) -> None:
        """Code that passes over a missing file would put blanks where the store has samples."""
        if len(gone := changes.missing) > max(MAX_SHARE * changes.files, 1):
            raise StoreError(
                f"{self.folder} was built from {changes.files:,} files that your code opens, and "
                f"{len(gone):,} are gone, such as {gone[0]}. Restore them, or if they are meant "
                "to go, pass --allow-drop."
            )

    def _recomputed(
        self, old: Manifest, spoilt: Collection[str], outdated: Positions
    ) -> str | None:
        """The key of a sample that differs from its stored self although its files do not."""
        index = mapped(self.folder / old.index.name)[0]
        places = Stamps.of(self.pipeline, self.listing, old.offline_stages).positions(index[STAMP])
        damaged = [number for number, it in enumerate(old.shards) if it.name in spoilt]
        unusable = places[np.isin(index["shard"], damaged)]
        places[np.isin(places, np.union1d(outdated, unusable))] = -1
        recomputer = Recomputer(self.pipeline, self.listing, self.folder, old, index, places)
        return next(map(self.listing.catalog.key, recomputer.differing(recomputer.chosen())), None)
