"""The process behind a `Contender`: it opens one loader, and times it whenever it is asked to."""

import ctypes
import importlib
import itertools
import json
import mmap
import os
import sys
import time
from pathlib import Path
from typing import Any

import PIL
import psutil
import torch
from epochs import Epochs

LEAD_IN_S = 0.1


def _views(images: Any) -> list[torch.Tensor]:
    return [images] if isinstance(images, torch.Tensor) else list(images)


def _used() -> tuple[float, int]:
    """CPU seconds, and bytes fetched from storage, with the workers'."""
    family = psutil.Process().children(recursive=True)
    cpu_s = time.process_time() + sum(sum(child.cpu_times()[:2]) for child in family)
    return cpu_s, sum(it.io_counters().read_bytes for it in [psutil.Process(), *family])


def _wait_until_idle() -> None:
    """So that this loader's prefetching takes no time from the next contender."""
    for _ in range(600):
        before = _used()[0]
        time.sleep(0.1)
        if _used()[0] - before < 0.03:
            return
    raise SystemExit("a contender still uses the CPU a minute after its last batch")


def _evict(folder: Path) -> int:
    """Returns the bytes that the folder holds."""
    from ppa.profiling.page_cache import evict

    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:  # mapped pages would stay
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            arguments = ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            ctypes.CDLL(None).madvise(*arguments)
    evict(files := [path for path in folder.rglob("*") if path.is_file()])
    return sum(path.stat().st_size for path in files)


class Stopwatch:
    def __init__(self) -> None:
        self._started, self._before = time.perf_counter(), _used()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def timing(self, samples: int) -> dict[str, float]:
        seconds, after = self.seconds, _used()
        return {
            "samples_per_s": samples / seconds,
            "cpu_us": 1e6 * (after[0] - self._before[0]) / samples,
            "read_bytes": after[1] - self._before[1],
        }


class TimedLoader:
    """A loader that goes on from window to window, and from the end of an epoch into the next."""

    def __init__(self, epochs: Epochs, workers: int) -> None:
        self._epochs, self._workers = epochs, workers
        self._batches = itertools.chain.from_iterable(epochs.run() for _ in itertools.count())

    def _take(self, batches: int) -> int:
        """Returns how many samples they held."""
        return sum(len(_views(next(self._batches))[0]) for _ in range(batches))

    def describe(self) -> dict[str, Any]:
        """Of the next batch."""
        views = _views(next(self._batches))
        return {
            "shapes": [list(view.shape[1:]) for view in views],
            "dtype": str(views[0].dtype),
            "channels_last": not views[0].is_contiguous(),
            "spread": float(views[0].float().std()),
        }

    def window(self, seconds: float) -> dict[str, float]:
        """The steady state, for at least so long.

        The clock starts once all that was prefetched is taken, and a fresh batch of each worker's
        too. Workers deliver in bursts, so it starts and stops at the end of one.
        """
        self._take(self._epochs.prefetched)
        lead_in = time.perf_counter()
        self._take(self._workers)
        while time.perf_counter() - lead_in < LEAD_IN_S:
            self._take(self._workers)
        samples, clock = 0, Stopwatch()
        while not samples or clock.seconds < seconds:
            samples += self._take(self._workers)
        return clock.timing(samples)

    def epoch(self) -> dict[str, float]:
        """A whole one, with its start."""
        self._epochs.settle()
        clock = Stopwatch()
        return clock.timing(sum(len(_views(images)[0]) for images in self._epochs.run()))

    def cold_epoch(self, folder: str) -> dict[str, float]:
        self._epochs.release()
        stored = _evict(Path(folder))
        timing = self.epoch()
        return timing | {"from_storage": timing["read_bytes"] / stored}


def serve(module: str, setup: dict[str, Any]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too

    def reply(message: dict[str, Any]) -> None:
        _wait_until_idle()
        print(json.dumps(message), file=replies, flush=True)

    open_epochs, started = importlib.import_module(module).open_epochs, time.perf_counter()
    loader = TimedLoader(open_epochs(**setup), setup["workers"])
    for method, *arguments in map(json.loads, sys.stdin):
        message = getattr(loader, method)(*arguments)
        if method == "describe":
            message |= {"first_batch_s": time.perf_counter() - started, "pillow": PIL.__version__}
        reply(message)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
