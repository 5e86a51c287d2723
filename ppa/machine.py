"""The CPUs and memory that this process may use, and counters of what it has used."""

import contextlib
import datetime
import functools
import json
import math
import os
import platform
import re
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

_LIBRARIES = (
    "ppa numpy numba pillow pillow-simd simplejpeg pyarrow duckdb torch torchvision soundfile soxr "
    "scipy selectolax tokenizers h5py av"
)
THREAD_POOL_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "SLURM_LOCALID",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
)
_JOB_VARIABLES = (
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _proc_value(path: Path, key: str) -> str | None:
    """The value on the first `key: value` line of a file in /proc."""
    found = re.search(rf"^{key}\s*:(.*)", _read(path), re.MULTILINE)
    return found[1].strip() if found else None


def _cgroups(controller: str, root: Path, process: str = "self") -> Iterator[Path]:
    """The folders of a process's cgroup and its ancestors, any of which may set a limit."""
    for line in _read(root / "proc" / process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        relative = Path(group.lstrip("/"))
        yield from (mount / folder for folder in (relative, *relative.parents))


def _quota_of(folder: Path) -> float:
    words = _read(folder / "cpu.max").split() or [
        _read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    limited = len(words) == 2 and all(word.isdigit() for word in words)
    return int(words[0]) / int(words[1]) if limited else math.inf


def cpu_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that cgroups v1 or v2 allow; infinite without a quota."""
    return min(map(_quota_of, _cgroups("cpu", root)), default=math.inf)


def _allowed_cpus() -> set[int]:
    return set(os.sched_getaffinity(0) if can_pin() else range(os.cpu_count() or 1))


def usable_cpus(root: Path = Path("/")) -> int:
    """How many workers can run at once, given affinity and quota."""
    return math.ceil(min(len(_allowed_cpus()), cpu_quota(root)))


def _affinity_of(process: str, root: Path) -> set[int]:
    """The CPUs that a process may use; none if it can't be seen."""
    listed = _proc_value(root / "proc" / process / "status", "Cpus_allowed_list")
    spans = (span.split("-") for span in listed.split(",")) if listed else ()
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _other_ranks(root: Path) -> dict[str, set[int]]:
    """A process of each of this job's other ranks on this machine, with the CPUs it may use."""
    variable = next((name for name in _LOCAL_RANK_VARIABLES if name in os.environ), None)
    if variable is None:
        return {}

    def started_with(process: str) -> dict[str, str]:
        entries = _read(root / "proc" / process / "environ").split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)

    own, ranks = started_with("self"), dict[str, tuple[str, set[int]]]()
    for process in (it.name for it in root.glob("proc/[0-9]*")):
        theirs = started_with(process)
        rank = theirs.get(variable, os.environ[variable])
        same_job = all(theirs.get(name) == own.get(name) for name in _JOB_VARIABLES)
        if rank == os.environ[variable] or not same_job:
            continue
        # A script that starts a rank under taskset or numactl is not pinned itself.
        cpus = _affinity_of(process, root)
        if cpus and (rank not in ranks or len(cpus) < len(ranks[rank][1])):
            ranks[rank] = process, cpus
    return dict(ranks.values())


def cpus_for_rank(local_ranks: int, root: Path = Path("/")) -> int:
    """This rank's share of the CPUs, when its job has `local_ranks` ranks on this machine.

    Each CPU, and each cgroup's quota, is divided among the ranks that use it. So ranks that are
    pinned to cores of their own get all of those.
    """
    if local_ranks <= 1:
        return usable_cpus(root)
    own, others = _allowed_cpus(), _other_ranks(root)
    if len(others) == local_ranks - 1:
        cpus = sum(1 / (1 + sum(cpu in it for it in others.values())) for cpu in own)
        groups = [set(_cgroups("cpu", root, process)) for process in others]
        quotas = [
            _quota_of(folder) / (1 + sum(folder in it for it in groups))
            for folder in _cgroups("cpu", root)
        ]
    else:  # the others can't be seen, or have yet to start
        inherited = _affinity_of(str(os.getppid()), root) == own
        among = len(own) if inherited else max(len(own), os.cpu_count() or 1)
        cpus, quotas = min(len(own), among / local_ranks), [cpu_quota(root) / local_ranks]
    return max(1, math.floor(round(min([cpus, *quotas]), 6)))


def usable_ram_bytes(root: Path = Path("/")) -> int:
    """The memory that the page cache could fill: what is available, within cgroup limits."""
    limits = [
        _read(folder / name).strip()
        for folder in _cgroups("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().available, *(int(x) for x in limits if x.isdigit())])


def keep_freed_memory() -> None:
    """Have `malloc` reuse the memory of a stage's temporary arrays, and not map it afresh.

    glibc returns large blocks to the system, at a page fault for every 4 kB of their next use,
    unless it has seen a larger one freed. So the same stage can take three times as long in one
    process as in another. Freeing the largest block that counts, untouched, settles that.
    """
    bytes(32 * 2**20 - 2**17)


def can_pin() -> bool:
    return hasattr(os, "sched_setaffinity")


@contextlib.contextmanager
def pin_to_cpus(cpus: int | None) -> Iterator[None]:
    """Keep this thread, and the threads that it starts, on `cpus` of the allowed CPUs."""
    if cpus is None or not can_pin():
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cpus])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def disk_bytes_read() -> int | None:
    """Bytes that this process and its ended children fetched from storage; None where unknown."""
    count = _proc_value(Path("/proc/self/io"), "read_bytes")
    return int(count) if count else None


def logical_bytes_read() -> int:
    """Bytes that this process and its ended children read, cached or not; 0 where unknown."""
    return int(_proc_value(Path("/proc/self/io"), "rchar") or 0)


def cpu_steal_s() -> float:
    """For how long a hypervisor has kept this thread's CPUs waiting, added up; 0 if unknown."""
    allowed = {f"cpu{number}" for number in _allowed_cpus()}
    lines = (line.split(None, 9) for line in _read(Path("/proc/stat")).splitlines())
    ticks = sum(int(words[8]) for words in lines if len(words) > 8 and words[0] in allowed)
    return ticks / os.sysconf("SC_CLK_TCK")


def cpu_model() -> str:
    named = _proc_value(Path("/proc/cpuinfo"), "model name")
    return named or platform.processor() or platform.machine()


@functools.cache
def library_versions() -> dict[str, str]:
    """The versions of Python and of the libraries on which samples and timings depend."""
    found = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def new_run_metadata() -> dict[str, Any]:
    """A new run's id, and what it records of the machine and the time at its start."""
    return {
        "run_id": uuid.uuid4().hex[:8],
        "host": platform.node(),
        "platform": platform.platform(),
        "cpu_model": cpu_model(),
        "ram_bytes": usable_ram_bytes(),
        "versions": json.dumps(library_versions()),
        "started_at": datetime.datetime.now(datetime.UTC).replace(tzinfo=None).isoformat(),
    }
