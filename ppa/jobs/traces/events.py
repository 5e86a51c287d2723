"""Converting a trace's events to a Parquet table of ppa's kinds, whichever torch wrote them."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from ppa.errors import Error, InputError, os_error_text
from ppa.jobs.traces.json_reader import read_events
from ppa.results.utf8 import escape_non_utf8

_SCHEMA = pa.schema(
    dict.fromkeys(("kind", "name", "thread", "stream"), pa.string())
    | {"at_us": pa.float64(), "us": pa.float64(), "correlation": pa.string()}
)
_BATCH_ROWS = 32_768
_BY_CATEGORY = {
    "kernel": ("kernel",),
    "copy": ("memcpy", "gpu_memcpy"),
    "memset": ("memset", "gpu_memset"),
    "call": ("runtime", "cuda_runtime", "cuda_driver"),
    "operator": ("operator", "cpu_op"),
    "annotation": ("user_annotation",),
}
_BY_NAME = {
    "step": r"ProfilerStep#\d{1,15}$",
    "data": r"enumerate\(Data(Loader|Pipe)\)#|ppa\.Loader$",
    "optimizer": r"Optimizer\.step#",
    "gloo": r"gloo:",
    "annotation": r"Optimizer\.|nccl:|DistributedDataParallel\.|## ",
}
_TAKES_A_BATCH = re.compile(r"aten::(to|conv\dd|linear)$")


@functools.lru_cache(4096)
def event_kind(category: str, name: str) -> str | None:
    kind = next((it for it, names in _BY_CATEGORY.items() if category.lower() in names), None)
    if kind == "kernel" and re.match("[nr]ccl", name, re.I):
        return "comm"
    if kind in ("operator", "annotation"):
        return next((it for it, names in _BY_NAME.items() if re.match(names, name)), kind)
    return kind


def finite_number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass
class TraceFile:
    """One rank's profiler trace, whose events have been copied to the Parquet file `table`."""

    path: Path
    table: Path
    rank: int | None = None
    world_size: int | None = None
    origin_us: float = 0.0
    """What the table's times count from, by the clock of the machine that wrote it."""
    batch_size: int | None = None
    """As the first operator that takes a batch shows, if shapes and a loader were recorded."""

    def _rows(self, metadata: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        origin, batch_at, loads = None, math.inf, False
        for event in read_events(self.path, metadata):
            name = escape_non_utf8(str(event.get("name", "")))
            if event.get("ph") != "X" or not (kind := event_kind(str(event.get("cat")), name)):
                continue
            if (at := finite_number(event.get("ts"))) is None:
                continue
            origin = self.origin_us = at if origin is None else origin
            loads |= kind == "data"
            args = event["args"] if isinstance(event.get("args"), dict) else {}
            if kind == "operator" and at < batch_at and _TAKES_A_BATCH.match(name):
                match args.get("Input Dims"):
                    case [[int(size), _, *rest], *_] if "to" not in name or len(rest) != 1:
                        self.batch_size, batch_at = size, at
            thread, stream = f"{event.get('pid')}/{event.get('tid')}", None
            if kind in ("kernel", "comm", "copy", "memset"):
                device = args.get("device", event.get("pid"))
                stream = f"{device}/{args.get('stream', event.get('tid'))}"
            link = None if (link := args.get("correlation")) is None else str(link)
            thread, stream, link = escape_non_utf8([thread, stream, link])
            duration = max(finite_number(event.get("dur")) or 0, 0)
            yield kind, name, thread, stream, at - origin, duration, link
        self.batch_size = self.batch_size if loads else None

    @classmethod
    def read(cls, path: Path, table: Path) -> "TraceFile":
        file, metadata, count = cls(path, table), dict[str, Any](), 0
        rows = file._rows(metadata)
        try:
            with pyarrow.parquet.ParquetWriter(table, _SCHEMA) as writer:
                while some := list(itertools.islice(rows, _BATCH_ROWS)):
                    writer.write_table(pa.table(list(zip(*some, strict=True)), schema=_SCHEMA))
                    count += len(some)
        except OSError as error:
            raise Error(
                f"{table} can't be written: {os_error_text(error)}. "
                "Make room, or name another temporary folder in $TMPDIR."
            ) from None
        if not count:
            raise InputError(
                f"{path} has none of the PyTorch profiler's events. Give a file from its "
                "export_chrome_trace, with an active step in it."
            )
        match metadata.get("distributedInfo"):
            case {"rank": int(rank), "world_size": int(size)}:
                file.rank, file.world_size = rank, size
        file.origin_us += (finite_number(metadata.get("baseTimeNanoseconds")) or 0) / 1000
        return file
