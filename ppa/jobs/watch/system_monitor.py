"""Readings of a node: its cores, disks, network and GPUs, and the memory of a job's processes."""

import contextlib
import importlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ppa import machine
from ppa.jobs.watch.process_memory import ProcessTreeMemory
from ppa.tabular import Row


class _SystemCounters(NamedTuple):
    """The kernel's running totals of CPU time and of bytes moved, at one moment."""

    moment: float
    cores: list[Any]
    moved: dict[str, int]


class GpuMonitor:
    """Reads each GPU's use and memory through NVML. Without NVML, it finds no GPUs."""

    def __init__(self) -> None:
        self._handles, self.uuids = list[Any](), list[str]()
        with contextlib.suppress(Exception):
            self._nvml = nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            for number in range(nvml.nvmlDeviceGetCount()):
                with contextlib.suppress(nvml.NVMLError):  # it counts those that a cgroup hides
                    handle = nvml.nvmlDeviceGetHandleByIndex(number)
                    self.uuids.append(os.fsdecode(nvml.nvmlDeviceGetUUID(handle)))
                    self._handles.append(handle)

    def _query(self, function: str) -> Iterator[Any]:
        for handle in self._handles:
            try:
                yield getattr(self._nvml, function)(handle)
            except self._nvml.NVMLError:  # as for the use of a GPU that MIG has divided
                yield None

    def read(self) -> Row:
        memory = list(self._query("nvmlDeviceGetMemoryInfo"))
        return {
            "gpu": [it and it.gpu for it in self._query("nvmlDeviceGetUtilizationRates")],
            "gpu_memory": [it and it.used for it in memory],
            "gpu_memory_share": [it and round(100 * it.used / it.total, 1) for it in memory],
        }


class SystemMonitor:
    """Takes readings of a machine's cores, disks, network and GPUs, and of a job's memory."""

    def __init__(self, job: psutil.Process, origin: float) -> None:
        self._memory, self._origin, self.gpus = ProcessTreeMemory(job), origin, GpuMonitor()
        self._allowed = os.sched_getaffinity(0) if machine.can_pin() else None
        # RAID and mapped devices would count the bytes of the disks under them again.
        self._disks = {path.parent.name for path in Path("/sys/block").glob("*/device")}
        self._last = self._counters()

    def _counters(self) -> _SystemCounters:
        disks, links = dict[str, Any](), psutil.net_io_counters(pernic=True, nowrap=False)
        with contextlib.suppress(NotImplementedError, OSError):  # some sandboxes hide them
            disks = psutil.disk_io_counters(perdisk=True, nowrap=False)
        own = [it for name, it in disks.items() if name in self._disks or not self._disks]
        outward = [it for name, it in links.items() if name not in ("lo", "lo0")]
        moved = {
            "disk_read": sum(it.read_bytes for it in own),
            "disk_write": sum(it.write_bytes for it in own),
            "network_in": sum(it.bytes_recv for it in outward),
            "network_out": sum(it.bytes_sent for it in outward),
        }
        moved = {name: count for name, count in moved.items() if own or "disk" not in name}
        return _SystemCounters(time.monotonic(), psutil.cpu_times(percpu=True), moved)

    def _cores(self, before: list[Any], after: list[Any]) -> Row:
        shares: dict[int, dict[str, float]] = {}
        for core, (then, now) in enumerate(zip(before, after, strict=False)):
            spent = {k: max(b - a, 0) for k, a, b in zip(now._fields, then, now, strict=True)}
            total = sum(it for name, it in spent.items() if not name.startswith("guest"))
            if total and (self._allowed is None or core in self._allowed):
                shares[core] = {name: 100 * it / total for name, it in spent.items()}
        if not shares:
            return {}
        busy = {n: round(100 - it["idle"] - it.get("iowait", 0), 1) for n, it in shares.items()}
        row: Row = {"cpu": _mean(list(busy.values())), "busiest_core": max(busy.values())}
        if psutil.LINUX:
            waits, stolen = ([it[name] for it in shares.values()] for name in ("iowait", "steal"))
            row |= {"io_wait": _mean(waits), "core_io_wait": round(max(waits), 1)}
            row["steal"] = _mean(stolen)
        return row | {"cores": [busy.get(core) for core in range(max(busy) + 1)]}

    def read(self) -> Row:
        """A row of what has happened since the last reading."""
        before, now = self._last, self._counters()
        self._last, seconds = now, now.moment - before.moment
        row: Row = {"at_s": round(now.moment - self._origin, 4), "seconds": round(seconds, 4)}
        row |= self._cores(before.cores, now.cores) | self.gpus.read()
        for name, count in now.moved.items():
            row[name] = round(max(count - before.moved.get(name, count), 0) / seconds)
        return row | self._memory.read()


def _mean(values: list[float]) -> float:
    return round(sum(values) / len(values), 1)
