"""Reads kernel timings from a profiler trace that was recorded with shapes."""

import contextlib
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from ppa.jobs.forecast.kernels.device_profile import HostOverheads
from ppa.jobs.forecast.kernels.kernel_model import KernelTiming
from ppa.jobs.forecast.operator_work import formula_for, operator_work
from ppa.jobs.forecast.work import OperatorWork, TensorSpec
from ppa.jobs.traces.analysis import analyse_trace
from ppa.jobs.traces.events import TraceFile, event_kind, finite_number
from ppa.jobs.traces.json_reader import read_events

_ITEMSIZES = {
    **dict.fromkeys(("bool", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("c10::Half", "c10::BFloat16", "short int"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "long int", "long long"), 8),
}


class _HostSpan(NamedTuple):
    """An operator, or a call to the GPU's runtime, on one host thread of a trace."""

    at_us: float
    end_us: float
    work: OperatorWork | None
    correlation: str
    """Links a call to the GPU, which has no `work`, to the kernels that it launched."""


def _parse_argument(kind: str, shape: Any, strides: Any, value: Any) -> Any:
    if kind == "TensorList":
        return [TensorSpec(tuple(it)) for it in shape]
    if kind in _ITEMSIZES:
        return TensorSpec(tuple(shape), _ITEMSIZES[kind], tuple(strides or ()))
    with contextlib.suppress(ValueError, AttributeError):
        return json.loads(value.lower())
    return None


def _work_of_event(name: str, args: dict[str, Any]) -> OperatorWork | None:
    if not name.startswith("aten::") or not formula_for(name := name.removeprefix("aten::")):
        return None
    try:
        kinds = args["Input type"]
        shapes, strides, values = (
            args.get(key) or [None] * len(kinds)
            for key in ("Input Dims", "Input Strides", "Concrete Inputs")
        )
        return operator_work(name, list(map(_parse_argument, kinds, shapes, strides, values)))
    except (KeyError, TypeError):
        return None


def _outermost_operators(spans: list[_HostSpan]) -> Iterator[tuple[_HostSpan, list[str]]]:
    """Each outermost operator that has a work formula, with its GPU calls' correlation ids."""
    outer, calls = None, list[str]()
    for span in sorted(spans, key=lambda it: (it.at_us, -it.end_us, it.work is None)):
        if outer and span.at_us < outer.end_us:
            calls += [] if span.work else [span.correlation]
        elif span.work:
            if outer:
                yield outer, calls
            outer, calls = span, []
    if outer:
        yield outer, calls


@dataclass(frozen=True)
class TraceTimings:
    """The time of each operator call in a trace: on a GPU its kernels', and else its own."""

    path: Path
    timings: list[KernelTiming]
    is_gpu: bool
    device: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        threads, about = defaultdict[str, list[_HostSpan]](list), dict[str, Any]()
        device_us = defaultdict[str, float](float)
        for event in read_events(path, about):
            name, at_us = str(event.get("name")), finite_number(event.get("ts"))
            if event.get("ph") != "X" or at_us is None or not isinstance(event.get("args"), dict):
                continue
            kind, us = event_kind(str(event.get("cat")), name), finite_number(event.get("dur")) or 0
            correlation = str(event["args"].get("correlation"))
            if kind in ("kernel", "memset", "copy"):
                # A copy to or from the host shows the bus's rate, and not the device's.
                device_us[correlation] += us if kind != "copy" or "DtoD" in name else math.nan
            elif (work := _work_of_event(name, event["args"])) or kind == "call":
                thread = f"{event.get('pid')}/{event.get('tid')}"
                threads[thread].append(_HostSpan(at_us, at_us + us, work, correlation))
        is_gpu, timings = bool(device_us), []
        for span, calls in (it for spans in threads.values() for it in _outermost_operators(spans)):
            us = sum(device_us[it] for it in calls) if is_gpu else span.end_us - span.at_us
            if span.work and us > 0:
                timings.append(KernelTiming(span.work, us))
        match about.get("deviceProperties") or about.get("computeProperties"):
            case [{"name": str(device)}, *_] if is_gpu:
                return cls(path, timings, is_gpu, device)
        return cls(path, timings, is_gpu, None)

    def overheads(self) -> HostOverheads:
        """The host's overheads in this trace, which include the profiler's own."""
        with tempfile.TemporaryDirectory(prefix="ppa-trace-") as scratch:
            found = analyse_trace(TraceFile.read(self.path, Path(scratch, "events.parquet")), {})
        host_us = defaultdict(float, found.host_us)
        idle_us = host_us.pop("cpu", 0) - (0 if self.is_gpu else sum(it.us for it in self.timings))
        host_us["between_operators"] += max(idle_us, 0)
        each = {kind: us / len(self.timings) for kind, us in host_us.items() if us}
        launch_us, gap_us = max(found.device.launch_us, 0), max(found.device.gap_us, 0)
        return HostOverheads(host_us=each, launch_us=launch_us, gap_us=gap_us)
