"""Runs `ppa calibrate`: gets timings from this machine or from files, and fits a profile."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ppa import machine
from ppa.errors import InputError, unknown_name_text
from ppa.jobs.forecast.kernels.device_profile import ASSUMED_OVERHEADS, DeviceProfile
from ppa.jobs.forecast.kernels.local_device import timing_setting
from ppa.jobs.forecast.kernels.microbenchmarks import time_kernels
from ppa.jobs.forecast.kernels.timing_tables import read_timing_table
from ppa.jobs.forecast.kernels.trace_timings import TraceTimings
from ppa.jobs.ranks.task import device_name, gpu_count
from ppa.progress import Progress
from ppa.results.recorder import RunWriter
from ppa.tabular import Row, TabularResult

_FITTING_SHARE = 0.15


@dataclass(frozen=True)
class Calibration(TabularResult):
    """A new device profile and its models' errors: what `ppa.calibrate` returns.

    As a table, it is its `operators`, which are the rows of the `calibrations` view.
    """

    run_id: str
    path: Path
    profile: DeviceProfile = field(repr=False)

    @property
    def operators(self) -> list[Row]:
        device, columns = self.profile.name, ("kind", "estimator", "timings", "error")
        return [
            {"device": device, "operator": name} | {it: getattr(model, it) for it in columns}
            for name, model in self.profile.operators.items()
        ]

    def to_dict(self) -> dict[str, Any]:
        about = {"run": self.run_id, "path": str(self.path), "device": self.profile.name}
        overheads = self.profile.overheads.model_dump()
        return about | {"operators": self.operators, "overheads": overheads}

    def _rows(self) -> list[Row]:
        return self.operators


def _local_device(name: str | None) -> torch.device:
    gpus = gpu_count()
    known = ["cpu", "cuda", *(f"cuda:{it}" for it in range(gpus))] if gpus else ["cpu"]
    if (name := name or ("cuda" if gpus else "cpu")) not in known:
        raise InputError(
            f"{unknown_name_text('--device', name, known)} For one elsewhere, give its files."
        )
    return torch.device(name)


def _time_device(device: torch.device, budget_s: float, progress: Progress) -> DeviceProfile:
    name, is_gpu = device_name(device), device.type == "cuda"
    progress.begin(f"Timing kernels on {name}", budget_s, timed=True)
    timings, overheads = time_kernels(device, budget_s * (1 - _FITTING_SHARE))
    threads = None if is_gpu else torch.get_num_threads()
    source = f"micro-benchmarks with torch {machine.library_versions()['torch']}"
    return DeviceProfile.fit(
        timings,
        [],
        name=name,
        is_gpu=is_gpu,
        threads=threads,
        sources=[source],
        overheads=overheads,
        setting=timing_setting(device),
    )


def _choose_device(names: Sequence[str], wanted: str | None) -> str | None:
    """The one device that `wanted` names. Any part of a name will do."""
    found = [it for it in names if (wanted or "").casefold() in it.casefold()]
    if wanted in names or not names:
        return wanted
    if not found:
        raise InputError(unknown_name_text("--device", wanted, names))
    if len(found) > 1:
        raise InputError(f"the files time {' and '.join(found)}. Choose one with --device.")
    return found[0]


def _fit_to_files(paths: Sequence[Path], wanted: str | None, progress: Progress) -> DeviceProfile:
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
    is_gpu, sources = all(kinds) and (name or "").lower() != "cpu", [it.name for it in paths]
    overheads = traces[0].overheads() if traces else ASSUMED_OVERHEADS
    timings = [it for trace in traces for it in trace.timings]
    progress.begin("Fitting")
    about = {"name": name or sources[0], "is_gpu": is_gpu, "threads": None, "sources": sources}
    return DeviceProfile.fit(timings, of_calls, overheads=overheads, **about)


def run_calibration(
    paths: list[Path], device: str | None, budget_s: float, out: Path, db: Path, progress: Progress
) -> Calibration:
    DeviceProfile.check_writable(out)
    writer = RunWriter(db, "calibrate")
    if paths:
        profile = _fit_to_files(paths, device, progress)
    else:
        profile = _time_device(_local_device(device), budget_s, progress)
    profile.write(out)
    result = Calibration(writer.run_id, out, profile)
    options = {"files": list(map(str, paths)), "budget_s": budget_s, "out": str(out)}
    writer.save(profile.name, options, _calibrations=result.operators)
    return result
