"""One loader in a process of its own, so that its CPU time, memory and libraries are its own."""

import contextlib
import ctypes
import json
import mmap
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil


class Contender:
    """`setup` has the fields of `peers.Work`, and `peer` or else `loader`, ppa's arguments."""

    def __init__(self, setup: dict[str, Any], first_on_path: str | None = None) -> None:
        path = os.pathsep.join(filter(None, [first_on_path, os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(setup, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": path},
        )
        self.about = self._reply()

    def _reply(self) -> dict[str, Any]:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"a contender ended early: {self._process.args[-1]}")
        return json.loads(line)

    def time(self, seconds: float, cold: bool = False) -> dict[str, float]:
        """Whole epochs, for at least so long."""
        print(json.dumps([seconds, cold]), file=self._process.stdin, flush=True)
        timing = self._reply()
        time.sleep(0.4)  # for it to finish prefetching
        return timing

    def peak_bytes(self) -> int:
        """Private and shared memory in one epoch. Files, cached or mapped, count for nobody."""
        peak, root = 0, psutil.Process(self._process.pid)
        with ThreadPoolExecutor(1) as pool:
            epoch = pool.submit(self.time, 0.5)
            while not epoch.done():
                peak = max(peak, sum(map(_held_bytes, [root, *root.children(recursive=True)])))
                time.sleep(0.02)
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


def _used() -> tuple[float, int]:
    """CPU seconds, and bytes fetched from storage, with the workers'."""
    family = psutil.Process().children(recursive=True)
    cpu_s = time.process_time() + sum(sum(child.cpu_times()[:2]) for child in family)
    return cpu_s, sum(it.io_counters().read_bytes for it in [psutil.Process(), *family])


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


def _serve(setup: dict[str, Any]) -> None:
    import PIL
    from common import PIPELINES
    from peers import PEERS, Epochs, Work

    import ppa

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    work = Work(setup["pipeline"], Path(setup["data"]), Path(setup["folder"]), setup["workers"])
    work.folder.mkdir(exist_ok=True)
    pipeline, started = ppa.load(PIPELINES[work.pipeline], work.data), time.perf_counter()
    if "peer" in setup:
        epochs = PEERS[setup["peer"]](work)
    else:
        loader = ppa.Loader(pipeline, workers=work.workers, **setup["loader"])
        epochs = Epochs(lambda: (batch["image"] for batch in loader))
    about = {"pillow": PIL.__version__}
    for images in epochs.run():
        about.setdefault("first_batch_s", time.perf_counter() - started)
        assert images.shape[1:] == (3, 224, 224)
        about.setdefault("spread", float(images.float().std()))
        about |= {"dtype": str(images.dtype), "channels_last": not images.is_contiguous()}
    print(json.dumps(about), file=replies, flush=True)

    for seconds, cold in map(json.loads, sys.stdin):
        if cold:
            epochs.release()
        stored = _evict(work.folder if any(work.folder.iterdir()) else work.data) if cold else 0
        epochs.settle()
        samples, before, started = 0, _used(), time.perf_counter()
        while not samples or time.perf_counter() - started < seconds:
            samples += sum(map(len, epochs.run()))
        took, after = time.perf_counter() - started, _used()
        timing = {"samples_per_s": samples / took, "cpu_us": 1e6 * (after[0] - before[0]) / samples}
        timing["from_storage"] = (after[1] - before[1]) / stored if cold else 0
        print(json.dumps(timing), file=replies, flush=True)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
