"""The machine and dataset that advice is for: the profiled ones, changed as the query says."""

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
    """A disk or object store, as the cost model sees it: its bandwidth and reads a second."""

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
    def from_rating(cls, rating: DiskRating) -> "DiskModel":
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
    """The cores, disks, RAM and dataset size for which throughput is predicted."""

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
        """The samples of an epoch, after filters and expansions. Rates and sizes count these."""
        return self.source_samples * self.outputs_per_sample

    @classmethod
    def of(cls, run: Run, query: AdviceQuery) -> "TrainingScenario":
        about = run.about
        store, source = _probed_disks(run)
        same_disk = about.same_disk
        emulated = about.disk_limit and DiskRating(about.disk_limit, run.options["iops"])
        if rating := query.disk or emulated:
            store = source = DiskModel.from_rating(rating)
            same_disk = True
        if query.iops:
            store = replace(store, iops=query.iops)
            source = replace(source, iops=query.iops) if same_disk else source
        if query.source_disk:
            source, same_disk = DiskModel.from_rating(query.source_disk), False

        is_cold = query.names_a_disk or emulated or set(run.options["cache"]) == {"cold"}
        ram = query.ram if query.ram is not None else 0 if is_cold else about.ram_bytes
        as_profiled = not query.names_a_disk or (
            query.disk == emulated and not (query.iops or query.source_disk)
        )
        cpus, samples = query.cpus or about.cpus, query.dataset_size or about.source_samples
        outputs = about.outputs_per_sample
        return cls(cpus, store, source, same_disk, ram, samples, outputs, as_profiled)

    def disk_of(self, cost: SplitCost) -> DiskModel:
        return self.source if cost.in_source else self.store

    def with_bandwidth(self, rate: float) -> "TrainingScenario":
        """This scenario with no cache, and this rate for the store's disk (and a source on it)."""
        store = replace(self.store, bytes_per_s=rate, write_bytes_per_s=rate, margin=0)
        source = replace(store, iops=self.source.iops) if self.same_disk else self.source
        return replace(self, store=store, source=source, ram_bytes=0, as_profiled=False)

    def assumptions(self, run: Run) -> list[str]:
        """Sentences that describe the scenario to the user."""
        about = run.about
        limited = " (emulated)" if about.cpus_limit == self.cpus else ""
        profiled = about.sampled_documents or about.sampled
        lines = [
            f"{format_count(self.cpus, 'core')}{limited} like the profiled {about.cpu_model}.",
            f"{format_count(self.source_samples, about.noun)} like the {profiled:,} profiled.",
        ]
        if self.outputs_per_sample != 1:
            each = format_number(self.outputs_per_sample)
            outputs = "packed windows" if about.sampled_documents else "output samples"
            lines.append(f"Each gives {each} {outputs}, and rates count those.")
        if self.same_disk:
            emulated = " (emulated)" if about.disk_limit and self.as_profiled else ""
            lines.append(f"One disk for source and store: {self.store}{emulated}.")
        else:
            lines += [f"The store's disk: {self.store}.", f"The source's disk: {self.source}."]
        if self.store.remote and self.source.remote:
            lines.append("Every read is a request to object storage, which RAM does not cache.")
        elif self.ram_bytes:
            local = " of what is local" if self.store.remote or self.source.remote else ""
            lines.append(f"{format_size(self.ram_bytes)} of RAM caches what fits{local}.")
        else:
            lines.append("Every read is cold; --ram lets memory cache what fits.")
        return lines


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
