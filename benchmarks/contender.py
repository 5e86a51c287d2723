"""One loader in a process of its own, so that its CPU time, memory and libraries are its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from common import log

EPOCH_SAMPLES = 20_000
PROGRAM = Path(__file__).with_name("timed_process.py")
NO_VERSION_CHECKS = {"LITDATA_DISABLE_VERSION_CHECK": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}


def passes_over(photos: int) -> int:
    """How often an epoch goes over the photographs, to be long enough that its start is slight."""
    return -(-EPOCH_SAMPLES // photos)


class Contender:
    """The loader that `module.open_epochs(**setup)` gives. `TimedLoader` explains the timings."""

    def __init__(
        self, module: str, setup: dict[str, Any], env: Mapping[str, str] | None = None
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, PROGRAM, module, json.dumps(setup, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **NO_VERSION_CHECKS, **(env or {})},
        )

    def _ask(self, *request: Any) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"a contender ended early: {self._process.args[-1]}")
        return json.loads(line)

    def first_batch(self) -> dict[str, Any]:
        return self._ask("describe")

    def window(self, seconds: float) -> dict[str, float]:
        return self._ask("window", seconds)

    def epoch(self) -> dict[str, float]:
        return self._ask("epoch")

    def cold_epoch(self, folder: Path) -> dict[str, float]:
        return self._ask("cold_epoch", folder)

    def peak_bytes(self) -> int:
        """Private and shared memory in a window. Files, cached or mapped, count for nobody."""
        peak, root = 0, psutil.Process(self._process.pid)
        with ThreadPoolExecutor(1) as pool:
            window = pool.submit(self.window, 0.3)
            while not window.done():
                peak = max(peak, sum(map(_held_bytes, [root, *root.children(recursive=True)])))
                time.sleep(0.02)
        window.result()
        return peak

    def close(self) -> None:
        root = psutil.Process(self._process.pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()


def _held_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return 0


@contextlib.contextmanager
def started(
    makers: Mapping[str, Callable[[], Contender]], warm_up: Callable[[Contender], dict[str, Any]]
) -> Iterator[tuple[dict[str, Contender], dict[str, dict[str, Any]]]]:
    """The contenders, and what `warm_up` returned for each. Two start at a time."""
    contenders: dict[str, Contender] = {}

    def start(name: str) -> dict[str, Any]:
        log(f"starting {name}")
        contenders[name] = makers[name]()
        return warm_up(contenders[name])

    try:
        with ThreadPoolExecutor(2) as pool:
            abouts = dict(zip(makers, pool.map(start, makers), strict=True))
        yield {name: contenders[name] for name in makers}, abouts
    finally:
        for contender in contenders.values():
            contender.close()


def first_batch_and_window(contender: Contender) -> dict[str, Any]:
    """A warm-up, which returns a description of the first batch."""
    about = contender.first_batch()
    contender.window(0.5)
    return about
