"""What `tune` has decided, and the file in which it keeps that for the next run."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from ppa.pipeline.strategy import NONE, Strategy
from ppa.stats import Estimate
from ppa.storage.local import replace_durably
from ppa.tuning.identity import DatasetIdentity, TuningConditions

MIN_GAIN = 1.1
"""How many times as fast as the original a loader must be, to replace it."""
RESULTS_FILE = "ppa.duckdb"
_FILE_NAME, _MOST_KEPT = "tune.json", 200


class LoaderGain(BaseModel, frozen=True):
    """The throughput of ppa's loader beside that of the original DataLoader."""

    samples_per_s: float
    original_samples_per_s: float
    ratio: Estimate
    basis: Literal["measured", "predicted"]
    """Measured by timing both loaders in turns, or predicted from a profile."""

    @property
    def is_enough(self) -> bool:
        return self.ratio.value >= MIN_GAIN and (self.basis == "predicted" or self.ratio.low > 1)


class TuningDecision(BaseModel, frozen=True):
    """How one dataset is to be loaded on one kind of machine, with the figures behind that."""

    dataset: DatasetIdentity
    profiled: DatasetIdentity
    """The version of it on which the figures were taken."""
    conditions: TuningConditions
    stage_shares: dict[str, float]
    """Of the CPU time that a sample of the original takes."""
    slowest_line: str | None
    """In a sentence, if most of that time is in the dataset's own code."""
    strategy: Strategy
    """The best that ppa has, even if the original is kept."""
    gain: LoaderGain
    keeps_original: bool
    bytes_per_sample: float
    """The most that the strategy's store should take."""
    wanted_bytes: int | None = None
    """The size of a faster store, for which there was no room."""
    obstacle: str | None = None
    """Why the store of a faster strategy can't be built."""
    store: str | None = None
    """The name of its store's folder."""
    source_mark: str = ""
    """What tells its source from another: the folder of its files, or a stream's first samples."""
    is_settled: bool = False
    """Its store is built, and its loader timed. Otherwise the next run goes on from here."""
    lost_its_store: bool = False
    """Its store was rebuilt for what seemed a later version of the dataset."""

    @property
    def needs_store(self) -> bool:
        return not self.keeps_original and self.strategy.split != NONE

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def is_for(self, dataset: DatasetIdentity, conditions: TuningConditions) -> bool:
        return self.dataset == dataset and self.conditions.is_like(conditions)


_DECISIONS = TypeAdapter(list[TuningDecision])


def read_decisions(folder: Path) -> list[TuningDecision]:
    """The folder's decisions, newest first. Any that can't be read are simply made again."""
    try:
        return _DECISIONS.validate_json((folder / _FILE_NAME).read_bytes())
    except (OSError, ValidationError):
        return []


def save_decision(folder: Path, decision: TuningDecision, takes_store: bool = False) -> None:
    """Add a decision, holding the folder's lock. With `takes_store`, the others lose that one."""
    kept = [decision]
    for other in read_decisions(folder):
        if not other.is_for(decision.dataset, decision.conditions):
            loses = takes_store and other.store == decision.store
            kept.append(other.changed(store=None, lost_its_store=True) if loses else other)
    partial = folder / f"{_FILE_NAME}.partial"
    partial.write_bytes(_DECISIONS.dump_json(kept[:_MOST_KEPT], indent=1))
    replace_durably(partial, folder / _FILE_NAME)
