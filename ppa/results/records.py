"""The rows that a run saves, as a dataclass for each table. See docs/reference/sql.md."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ppa.pipeline.strategy import Variant
from ppa.wording import translate

RunStatus = Literal["running", "finished", "interrupted", "failed"]
LINES, SLOWEST_LINE, SPLIT_CHANGE = LINE_RULES = ("lines", "slowest_line", "split_change")
"""The rules of the findings on a torch dataset's own code. They quote it, in several lines."""


@dataclass(frozen=True)
class TableRecord:
    """A row of the results table that `table` names."""

    table: ClassVar[str]


@dataclass(frozen=True)
class BaseRunRecord(TableRecord):
    """A row of `runs`, with the columns that every kind of run has."""

    table = "_runs"

    run_id: str
    kind: str
    name: str
    status: RunStatus
    started_at: str
    elapsed_s: float
    options: str
    host: str
    platform: str
    cpu_model: str
    cpus: int
    ram_bytes: int
    versions: str

    @property
    def label(self) -> str:
        """Such as `run 3f2a9c41 (images, interrupted)`."""
        status = "" if self.status == "finished" else f", {self.status}"
        return f"run {self.run_id} ({self.name}{status})"


@dataclass(frozen=True)
class ProfileRunRecord(BaseRunRecord):
    """A profile's row of `runs`, which adds its pipeline, sample counts and emulated limits."""

    spec: str
    spec_path: str | None
    data_path: str | None
    fingerprint: str
    cpus_limit: int | None
    disk_limit: float | None
    source_samples: int = 0
    sampled: int = 0
    bad_samples: int = 0
    outputs_per_sample: float = 1.0
    same_disk: bool = True
    sampled_documents: int | None = None
    """Only if the pipeline packs. Then `sampled` counts groups, and `source_samples` documents."""

    @property
    def source_rows(self) -> int:
        """The source's good samples, counted as `sampled` is: documents by their groups."""
        share = self.sampled / (self.sampled_documents or self.sampled)
        return max(round((self.source_samples - self.bad_samples) * share), 1)

    @property
    def noun(self) -> str:
        """What the source holds."""
        return "document" if self.sampled_documents else "sample"


@dataclass(frozen=True)
class StageRecord(TableRecord):
    """A row of `stages`: one stage's CPU time and output size for a sample, on one core."""

    table = "_stages"

    ordinal: int
    stage: str
    kind: str
    random: bool
    cpu_us: float
    bytes_out: float
    output: str
    cpu_variation: float = 0.0
    pillow_simd_us: float | None = None


@dataclass(frozen=True)
class StageTimeRecord(TableRecord):
    """A stage's CPU time for a sample, and half of its 90% interval, in natural logarithms."""

    ordinal: int
    stage: str
    kind: str
    cpu_us: float
    margin: float


class BatchStageRecord(StageTimeRecord):
    """A row of `batch_stages`: collating in ppa's loader, or a stage that takes whole batches."""

    table = "_batch_stages"


class OriginalStageRecord(StageTimeRecord):
    """A row of `original_stages`: a part of the user's own DataLoader, with nothing swapped."""

    table = "_original_stages"


@dataclass(frozen=True)
class PictureRecord(TableRecord):
    """One sample after the stage of this ordinal, for the report: a picture, or else words."""

    table = "_pictures"

    sample: int
    ordinal: int
    jpeg_base64: str | None
    text: str


@dataclass(frozen=True)
class SplitRecord(TableRecord):
    """A row of `splits`: the size and build cost of storing one split with one codec."""

    table = "_splits"

    split: str
    codec: str
    ordinal: int
    offline_stages: int
    eligible: bool
    reason: str | None
    bytes_per_sample: float
    raw_bytes_per_sample: float
    bytes_variation: float
    cpu_variation: float
    decompress_us: float
    build_cpu_us: float
    build_s: float | None = None
    rows_per_sample: float = 1.0
    executors: str = "threads"
    online_us: float = 0.0
    rewrites: str = ""
    psnr_db: float | None = None
    worst_error: float | None = None
    read_share: float = 1.0
    bytes_residual: float | None = None
    cpu_residual: float | None = None

    @property
    def variant(self) -> Variant:
        return self.split, self.rewrites, self.codec


@dataclass(frozen=True)
class TrialRecord(TableRecord):
    """A row of `trials`: one timing of one strategy in one cache state."""

    table = "_trials"

    trial: int
    round: int
    strategy_id: str
    split: str
    rewrites: str
    codec: str
    shard_bytes: int
    shuffle: str
    workers: int
    executor: str
    batch_size: int
    cache: str
    cpus_limit: int | None
    disk_limit: float | None
    samples_per_s: float
    samples: int
    seconds: float
    startup_s: float
    first_batch_s: float
    warmup_batches: int
    cpu_us: float
    stolen_share: float
    storage_us: float
    decode_us: float
    transform_us: float
    augment_us: float
    bytes_read: int
    disk_bytes: int | None
    cache_verified: bool
    storage_per_s: float | None = None
    gil_us: float | None = None
    disturbed: bool = False


@dataclass(frozen=True)
class CoreTimingRecord(TableRecord):
    """A row of `core_timings`: a split's or stage's time on one core, beside the reference's."""

    table = "_core_timings"

    visit: int
    kind: str
    name: str
    digest: str
    cpu_us: float
    wait_us: float
    reference_us: float
    reference: str
    crowding: float


@dataclass(frozen=True)
class ProbeRecord(TableRecord):
    """A row of `probes`: the measured speed of a disk, a URL or memory for one access pattern."""

    table = "_probes"

    medium: Literal["source", "store", "memory"]
    pattern: Literal["sequential", "random", "small_files", "write", "copy"]
    concurrency: int
    bytes_per_s: float
    ops_per_s: float
    verified: bool
    cpu_us: float | None = None


@dataclass(frozen=True)
class Finding(TableRecord):
    """A row of `findings`: whether a named diagnostic rule fired, and what to do if it did."""

    table = "_findings"

    rule: str
    status: Literal["fired", "passed", "not_applicable"]
    message: str
    remedy: str | None = None

    def translated(self) -> "Finding":
        """The finding in the words of this process's user, who may not be the one who saved it."""
        remedy = self.remedy and translate(self.remedy)
        return Finding(self.rule, self.status, translate(self.message), remedy)
