"""The machine and dataset that advice is for: the profiled ones, changed as the question says."""

import math
from dataclasses import dataclass, replace

from ppa.advice.query import AdviceQuery
from ppa.advice.split_costs import SplitCost
from ppa.flags import DISK_PRESETS, DiskRating
from ppa.results.run import Run
from ppa.units import format_count, format_number, format_rate, format_size

PROBE_MARGIN = 0.25
"""How far a disk may run from a probe of a second or two. A rate that is given is taken as true."""


@dataclass(frozen=True)
class DiskModel:
    bytes_per_s: float
    iops: float
    write_bytes_per_s: float
    margin: float = 0.0
    remote: bool = False
    """Object storage: RAM does not cache it, and requests are paid for."""
    latency_s: float | None = None
    request_cpu_us: float = 0.0
    byte_cpu_us: float = 0.0
    """The client's time for a request, and for each byte of it."""

    @classmethod
    def rated(cls, rating: DiskRating) -> "DiskModel":
        rate, remote = rating.bytes_per_s, rating == DISK_PRESETS["s3"]
        return cls(rate, rating.iops or math.inf, rate, remote=remote)

    def __str__(self) -> str:
        if self.bytes_per_s == self.iops == math.inf:
            return "not known, so taken as no limit"
        rate = format_rate(self.bytes_per_s) if self.bytes_per_s < math.inf else "any bandwidth"
        reads = format_number(self.iops) if self.iops < math.inf else "any number of"
        wait = f", each taking {format_number(1000 * self.latency_s)} ms" if self.latency_s else ""
        return f"{rate} and {reads} reads a second{wait}" + (", as probed" if self.margin else "")


@dataclass(frozen=True)
class TrainingScenario:
    cpus: int
    store: DiskModel
    source: DiskModel
    same_disk: bool
    ram_bytes: float
    """What the page cache can hold. 0 makes every read cold, and infinity every read warm."""
    source_samples: int
    outputs_per_sample: float
    as_profiled: bool
    """Whether the disks are those on which the cold trials ran."""

    @property
    def samples(self) -> float:
        """After filters and expansions. Rates and sizes count these."""
        return self.source_samples * self.outputs_per_sample

    @classmethod
    def of(cls, run: Run, question: AdviceQuery) -> "TrainingScenario":
        about = run.about
        store, source = _probed_disks(run)
        same_disk = about.same_disk
        emulated = about.disk_limit and DiskRating(about.disk_limit, run.options["iops"])
        if rating := question.disk or emulated:
            store, source, same_disk = DiskModel.rated(rating), DiskModel.rated(rating), True
        if question.iops:
            store = replace(store, iops=question.iops)
            source = replace(source, iops=question.iops) if same_disk else source
        if question.source_disk:
            source, same_disk = DiskModel.rated(question.source_disk), False

        caches = set(run.options["cache"])
        if question.ram_bytes is not None:
            ram_bytes = question.ram_bytes
        elif question.names_a_disk or emulated or caches == {"cold"}:
            ram_bytes = 0
        else:
            ram_bytes = about.ram_bytes
        unchanged = not question.names_a_disk or (
            question.disk == emulated and not (question.iops or question.source_disk)
        )
        samples = question.dataset_size or about.source_samples
        return cls(
            question.cpus or about.cpus,
            store,
            source,
            same_disk,
            ram_bytes,
            samples,
            about.outputs_per_sample,
            unchanged,
        )

    def disk_of(self, cost: SplitCost) -> DiskModel:
        return self.source if cost.in_source else self.store

    def with_bandwidth(self, bytes_per_s: float) -> "TrainingScenario":
        """Cold reads at this rate from the store's disk, which may be the source's too."""
        store = replace(
            self.store, bytes_per_s=bytes_per_s, write_bytes_per_s=bytes_per_s, margin=0
        )
        source = replace(store, iops=self.source.iops) if self.same_disk else self.source
        return replace(self, store=store, source=source, ram_bytes=0, as_profiled=False)

    def assumptions(self, run: Run) -> list[str]:
        about = run.about
        limited = " (emulated)" if about.cpus_limit == self.cpus else ""
        said = [
            f"{format_count(self.cpus, 'core')}{limited} like the profiled {about.cpu_model}.",
            f"{format_count(self.source_samples, 'sample')} like the {about.sampled:,} profiled.",
        ]
        if self.outputs_per_sample != 1:
            each = format_number(self.outputs_per_sample)
            said.append(f"Each gives {each} output samples, and rates count those.")
        if self.same_disk:
            emulated = " (emulated)" if about.disk_limit and self.as_profiled else ""
            said.append(f"One disk for source and store: {self.store}{emulated}.")
        else:
            said += [f"The store's disk: {self.store}.", f"The source's disk: {self.source}."]
        if self.store.remote and self.source.remote:
            said.append("Every read is a request to object storage, which RAM does not cache.")
        elif self.ram_bytes:
            local = " of what is local" * (self.store.remote or self.source.remote)
            said.append(f"{format_size(self.ram_bytes)} of RAM caches what fits{local}.")
        else:
            said.append("Every read is cold; --ram lets memory cache what fits.")
        return said


def _probed_disks(run: Run) -> tuple[DiskModel, DiskModel]:
    row = run.disks[0] if run.disks else {}

    def disk(name: str) -> DiskModel:
        figures = (f"{name}_bytes_per_s", f"{name}_iops", "write_bytes_per_s")
        bandwidth, iops, write = (row.get(figure) or math.inf for figure in figures)
        if not (latency_s := row.get(f"{name}_latency_s")):
            return DiskModel(bandwidth, iops, write, PROBE_MARGIN)
        client = row["request_cpu_us"], row["byte_cpu_us"]
        return DiskModel(bandwidth, iops, write, PROBE_MARGIN, True, latency_s, *client)

    return disk("store"), disk("source")
