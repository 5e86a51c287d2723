"""A run of `ppa calibrate`: timings from this machine or from files, fitted and saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ppa import machine
from ppa.errors import InputError, unknown_name_text
from ppa.jobs.forecast.kernels import microbenchmarks
from ppa.jobs.forecast.kernels.device_profile import ASSUMED_OVERHEADS, DeviceProfile, HostOverheads
from ppa.jobs.forecast.kernels.kernel_model import KernelTiming, fit_kernel_models
from ppa.jobs.forecast.kernels.timing_tables import read_timing_table
from ppa.jobs.forecast.kernels.trace_timings import TraceTimings
from ppa.jobs.ranks.task import device_name, gpu_count
from ppa.progress import Progress
from ppa.results.recorder import RunWriter
from ppa.tabular import Row, TabularResult

_FITTING_SHARE = 0.15


@dataclass(frozen=True)
class Calibration(TabularResult):
    """As a table, it is its `operators`, which are the rows of the `calibrations` view."""

    run_id: str
    path: Path
    profile: DeviceProfile = field(repr=False)

    @property
    def operators(self) -> list[Row]:
        return [
            {"device": self.profile.name, "operator": name, "kind": it.kind,
             "estimator": it.estimator, "timings": it.timings, "error": it.error}
            for name, it in self.profile.operators.items()
        ]  # fmt: skip

    def to_dict(self) -> dict[str, Any]:
        about = {"run": self.run_id, "path": str(self.path), "device": self.profile.name}
        overheads = self.profile.overheads.model_dump()
        return about | {"operators": self.operators, "overheads": overheads}

    def _rows(self) -> list[Row]:
        return self.operators


class _DeviceTimings(NamedTuple):
    about: dict[str, Any]
    overheads: HostOverheads
    of_kernels: list[KernelTiming]
    of_calls: list[KernelTiming]


def _local_device(name: str | None) -> torch.device:
    gpus = gpu_count()
    known = ["cpu", *["cuda"] * bool(gpus), *(f"cuda:{it}" for it in range(gpus))]
    if (name := name or known[bool(gpus)]) not in known:
        raise InputError(
            f"{unknown_name_text('--device', name, known)} For one elsewhere, give its files."
        )
    return torch.device(name)


def _measure_timings(device: torch.device, budget_s: float, progress: Progress) -> _DeviceTimings:
    progress.begin(f"Timing kernels on {device_name(device)}", budget_s, timed=True)
    timings, overheads = microbenchmarks.time_kernels(device, budget_s * (1 - _FITTING_SHARE))
    is_gpu = device.type == "cuda"
    about = {
        "name": device_name(device), "is_gpu": is_gpu,
        "threads": None if is_gpu else torch.get_num_threads(),
        "sources": [f"micro-benchmarks with torch {machine.library_versions()['torch']}"],
    }  # fmt: skip
    return _DeviceTimings(about, overheads, timings, [])


def _choose_device(names: Sequence[str], wanted: str | None) -> str | None:
    """Any part of a name will do."""
    found = [it for it in names if (wanted or "").casefold() in it.casefold()]
    if wanted in names or not names:
        return wanted
    if not found:
        raise InputError(unknown_name_text("--device", wanted, names))
    if len(found) > 1:
        raise InputError(f"the files time {' and '.join(found)}. Choose one with --device.")
    return found[0]


def _read_timings(paths: Sequence[Path], wanted: str | None, progress: Progress) -> _DeviceTimings:
    progress.begin("Reading timings")
    is_trace = {it: it.name.lower().removesuffix(".gz").endswith(".json") for it in paths}
    traces = [TraceTimings.read(it) for it in paths if is_trace[it]]
    tables = [it for path in paths if not is_trace[path] for it in read_timing_table(path).items()]
    for trace in (it for it in traces if not it.timings):
        raise InputError(f"{trace.path} has no shapes. Profile with record_shapes=True.")
    named = {*(device for device, _ in tables), *(it.device for it in traces)}
    name = _choose_device(sorted(filter(None, named)), wanted)
    traces = [it for it in traces if it.device in (name, None)]
    of_calls = [it for device, timings in tables if device in (name, None) for it in timings]
    kinds = {it.is_gpu for it in traces}
    if name and any(device == name for device, _ in tables):
        kinds.add(name.lower() != "cpu")
    if len(kinds) > 1:
        raise InputError("some files are of a GPU, and some of a CPU. Give those of one device.")
    about = {
        "name": name or paths[0].name, "is_gpu": all(kinds) and (name or "").lower() != "cpu",
        "threads": None, "sources": [it.name for it in paths],
    }  # fmt: skip
    overheads = traces[0].overheads() if traces else ASSUMED_OVERHEADS
    return _DeviceTimings(
        about, overheads, [it for trace in traces for it in trace.timings], of_calls
    )


def _fit_profile(found: _DeviceTimings) -> DeviceProfile:
    """Where a table and a trace both have an operator, the one with more shapes is kept."""
    both = zip(
        fit_kernel_models(found.of_kernels, False),
        fit_kernel_models(found.of_calls, True),
        strict=True,
    )
    operators, kinds = (
        dict(sorted([*a.items(), *b.items()], key=lambda it: (it[0], it[1].timings)))
        for a, b in both
    )
    return DeviceProfile(**found.about, overheads=found.overheads, operators=operators, kinds=kinds)


def run_calibration(
    paths: Sequence[Path], device: str | None, budget_s: float, out: Path, db: Path,
    progress: Progress,
) -> Calibration:  # fmt: skip
    DeviceProfile.claim(out)
    entry = RunWriter(db, "calibrate")
    if paths:
        found = _read_timings(paths, device, progress)
        progress.begin("Fitting")
    else:
        found = _measure_timings(_local_device(device), budget_s, progress)
    (profile := _fit_profile(found)).write(out)
    result = Calibration(entry.run_id, out, profile)
    options = {"files": list(map(str, paths)), "budget_s": budget_s, "out": str(out)}
    entry.save(profile.name, options, _calibrations=result.operators)
    return result
