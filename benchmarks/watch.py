"""How truly a watch measures a job, and what it costs."""

import contextlib
import functools
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from common import ROOT, arguments, interleave, jpegs_in, log, paired, save, spread
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import ppa
from ppa.jobs.watch.hooks import installer
from tutorial import link_by_class

BATCH, SIDE, STEPS = 16, 48, 48
FAULTS = {
    # workers, seconds of sleep for a batch
    "a short sleep": (0, 0.005),
    "a long sleep": (0, 0.04),
    "a slow worker": (1, 0.05),
    "JPEG decoding": (0, 0.0),
    "JPEG decoding in workers": (2, 0.0),
}
LATE_RANK, TUTORIAL = "one slow rank of two", "the tutorial"
PARTS = ("accuracy", "overhead", "cost", "memory")


class Batches(Dataset):
    """A dataset of whole batches, which are slowed by a sleep or by decoding JPEGs."""

    def __init__(self, sleep_s: float = 0, files: list[Path] | None = None) -> None:
        self.sleep_s, self.files, self.ready = sleep_s, files, torch.rand(BATCH, 3, SIDE, SIDE)
        self.prepare = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])

    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.sleep_s)
        if not self.files:
            return self.ready.clone()
        own = (self.files[(index * BATCH + n) % len(self.files)] for n in range(BATCH))
        return torch.stack([self.prepare(Image.open(file).convert("RGB")) for file in own])


def network() -> nn.Module:
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model: nn.Module, batches: Iterable[torch.Tensor]) -> dict[str, float]:
    """By the job's own stopwatch, after its first step."""
    optimizer, moments = torch.optim.SGD(model.parameters(), 1e-4), []
    for batch in batches:
        arrived = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        moments.append((arrived, time.perf_counter()))
    seconds, working = moments[-1][1] - moments[0][1], sum(b - a for a, b in moments[1:])
    return {"share": 1 - working / seconds, "rate": BATCH * (STEPS - 1) / seconds}


def from_memory(model: nn.Module) -> float:
    return train(model, [torch.rand(BATCH, 3, SIDE, SIDE) for _ in range(STEPS)])["rate"]


@contextlib.contextmanager
def started_watch(db: str = "ppa.duckdb") -> Iterator[Any]:
    """A watch whose watcher has started, as it has by the time that a script has imported torch."""
    with ppa.watch(db=db, quiet=True) as watching:
        while not any(Path(f"{db}.spool", watching.run_id).glob("_nodes.*")):
            time.sleep(0.01)
        yield watching


def as_a_rank(sleep_s: float, rounds: int) -> None:
    """In each round, the slow job under watch between two that are fed from memory."""
    torch.distributed.init_process_group("gloo")
    model, rank = nn.parallel.DistributedDataParallel(network()), torch.distributed.get_rank()
    loader = DataLoader(Batches(sleep_s * rank), None, num_workers=1)
    for number in range(rounds):
        before = 2 * from_memory(model)
        with started_watch(db=f"rank{rank}-{number}.duckdb"):
            torch.distributed.barrier()
            train(model, loader)
        torch.distributed.barrier()
        after = 2 * from_memory(model)
        found = [train(model, loader)["share"], before, after]
        Path(f"rank{rank}-{number}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


Outcome = tuple[Any, float | None, float, float]
"""What the watch found, the true share of waiting, and the rate from memory before and after."""


def late_rank(rounds: int) -> list[Outcome]:
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, __file__, "rank", str(rounds)], env=environment, check=True)
    return [
        (
            ppa.merge(f"rank0-{it}.duckdb", f"rank1-{it}.duckdb").pace,
            *json.loads(Path(f"rank1-{it}.json").read_text()),
        )
        for it in range(rounds)
    ]


def planted(name: str, files: list[Path], _: int) -> Outcome:
    (workers, sleep_s), model = FAULTS[name], network()
    loader = DataLoader(Batches(sleep_s, None if sleep_s else files), None, num_workers=workers)
    before = from_memory(model)
    with started_watch() as watching:
        slow = train(model, loader)
    after = from_memory(model)
    if workers:  # its stopwatch has counted the pauses, so it is run again unwatched
        slow = train(model, loader)
    return watching.diagnosis.pace, slow["share"], before, after


def tutorial_script(files: list[Path]) -> str:
    """The tutorial's first script, with its photographs laid out in the current folder."""
    link_by_class(files, Path("photos"))
    return runpy.run_path(str(ROOT / "tests/tutorial.py"))["BLOCKS"][0][1]


FED_FROM_MEMORY = """    import time
    held = [(images.clone(), labels) for images, labels in loader]
    class Timed:
        def __iter__(self):
            started = time.perf_counter()
            yield from held
            print(len(dataset) / (time.perf_counter() - started))
    loader = Timed()
    layers ="""


def tutorial(script: str, _: int) -> Outcome:
    """The script in processes of its own: watched, and with a whole epoch's batches in memory."""

    def fed() -> float:
        command = [sys.executable, "-c", script.replace("    layers =", FED_FROM_MEMORY)]
        rates = subprocess.run(command, check=True, capture_output=True).stdout.split()
        return statistics.harmonic_mean(map(float, rates[1:]))

    Path("train.py").write_text(script)
    before, watched = fed(), ppa.watch([sys.executable, "train.py"], quiet=True)
    return watched.diagnosis.pace, None, before, fed()


def accuracy(files: list[Path], script: str, args: Any) -> dict[str, Any]:
    cases = {name: functools.partial(planted, name, files) for name in FAULTS}
    cases[TUTORIAL] = functools.partial(tutorial, script)
    found = interleave({k: it for k, it in cases.items() if k in args.cases}, range(args.rounds))
    if LATE_RANK in args.cases:
        found[LATE_RANK] = late_rank(args.rounds)
    results = {}
    for name, outcomes in found.items():
        paces, shares, before, after = zip(*outcomes, strict=True)
        truths = list(map(statistics.harmonic_mean, zip(before, after, strict=True)))
        rates = [it.samples_per_s_without_input_wait for it in paces]
        intervals = [
            (it.interval_without_input_wait, t) for it, t in zip(paces, truths, strict=True)
        ]
        results[name] = {
            "to_fed_from_memory": paired(rates, truths),
            "control": paired(after, before),
            "rounds_measured": sum(bool(it) for it, _ in intervals),
            "intervals_that_hold": sum(bool(it) and it[0] <= t <= it[1] for it, t in intervals),
        }
        if name != TUTORIAL:
            points = [100 * (it.data_share - true) for it, true in zip(paces, shares, strict=True)]
            results[name]["true_share"] = statistics.median(shares)
            results[name]["error_points"] = {"median": statistics.median(points), "rounds": points}
    return results


def overhead(script: str, rounds: int) -> dict[str, Any]:
    """The time that the tutorial's loader takes with the hooks and their sampler ÷ without.

    The watcher's process is left out, since `cost` has it. Turns of a few batches are short enough
    for the machine's drift to cancel.
    """
    names: dict[str, Any] = {"__name__": "tutorial"}
    exec(script, names)
    part, results = torch.utils.data.Subset(names["make_dataset"](), range(128)), {}

    def seconds(loader: DataLoader, watched: bool, _: int) -> float:
        with hooks() if watched and not loader.num_workers else contextlib.nullcontext():
            started = time.perf_counter()
            for _ in loader:
                pass
            return time.perf_counter() - started

    for workers in (0, 2):
        turns = {}
        for name in ("watched", "unwatched", "control"):
            loader = DataLoader(part, 16, num_workers=workers, persistent_workers=workers > 0)
            with hooks() if name == "watched" else contextlib.nullcontext():
                list(loader)  # workers keep the hooks that they were forked with
            turns[name] = functools.partial(seconds, loader, name == "watched")
        took = interleave(turns, range(6 * rounds))
        results[f"{workers} workers"] = {
            it: paired(took[it], took["unwatched"]) for it in ("watched", "control")
        }
    return results


@contextlib.contextmanager
def hooks() -> Iterator[None]:
    """A watch's hooks alone, sampling at their full rate however long this takes."""
    settings = {"folder": ".", "origin": time.monotonic() + 3600, "operators": 0, "pause_s": 0}
    installed = installer.install(json.dumps(settings))
    try:
        yield
    finally:
        installed.remove()


def watcher() -> psutil.Process:
    return next(
        it for it in psutil.Process().children() if "ppa.jobs.watch.watcher" in it.cmdline()
    )


def light_job(steps: int, step_s: float, each: Callable[[int], None]) -> None:
    """As many module calls as ResNet-50 makes, but so little work that the hooks' shows."""
    model = nn.Sequential(nn.Linear(4, 4), *(nn.Identity() for _ in range(175 if step_s else 0)))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.0), torch.ones(BATCH, 4)
    due = time.perf_counter()
    for step, inputs in enumerate(DataLoader([batch] * (steps + 1), None)):
        each(step)
        model(inputs).sum().backward()
        optimizer.step()
        due += step_s
        time.sleep(max(due - time.perf_counter(), 0))


def cost(rounds: int) -> dict[str, Any]:
    """At 20 ms a step, once the watcher has started."""
    first, last, watchers = 100, 850, list[float]()

    def cpu_us(watched: bool, _: int) -> float:
        marks = []

        def mark(step: int) -> None:
            if step in (first, last):
                own = time.process_time()
                theirs = sum(watcher().cpu_times()[:2]) if watched else 0
                marks.append((time.process_time() if step == first else own, theirs))

        if watched:
            with ppa.watch(quiet=True):
                light_job(last, 0.02, mark)
        else:
            light_job(last, 0.02, mark)
        own, theirs = (1e6 * (b - a) / (last - first) for a, b in zip(*marks, strict=True))
        if watched:
            watchers.append(theirs)
        return own + theirs

    ways = {"watched": True, "unwatched": False, "control": False}
    used = interleave({k: functools.partial(cpu_us, it) for k, it in ways.items()}, range(rounds))

    def added(name: str) -> dict[str, Any]:
        more = [a - b for a, b in zip(used[name], used["unwatched"], strict=True)]
        return {"median": statistics.median(more), "rounds": more}

    return {
        "added_us": added("watched"),
        "of_which_watcher_us": spread(watchers),
        "control_us": added("control"),
        "unwatched_us": spread(used["unwatched"]),
    }


def memory(rounds: int) -> dict[str, Any]:
    """The watcher's, at each fifth of 100,000 steps."""
    sizes, cpu_us = list[list[float]](), list[float]()

    def mark(step: int) -> None:
        if step and step % 20_000 == 0:
            sizes[-1].append(watcher().memory_info().rss / 1e6)
            if step == 100_000:
                cpu_us.append(10 * sum(watcher().cpu_times()[:2]))

    for _ in range(rounds):
        sizes.append([])
        with ppa.watch(patience="4s", quiet=True):
            light_job(100_000, 0, mark)
        log(f"watcher's MB: {sizes[-1]}")
    return {
        "mb": [statistics.median(each) for each in zip(*sizes, strict=True)],
        "last_to_second": paired([it[-1] for it in sizes], [it[1] for it in sizes]),
        "watcher_cpu_us": spread(cpu_us),
    }


def main() -> None:
    parser = arguments(__doc__, "watch")
    cases = (*FAULTS, LATE_RANK, TUTORIAL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="of accuracy")
    args = parser.parse_args()
    files, out = jpegs_in(args.data.absolute()), args.out.absolute()
    with tempfile.TemporaryDirectory(dir=os.path.abspath(args.scratch)) as folder:
        os.chdir(folder)
        script = tutorial_script(files)
        parts = {
            "accuracy": lambda: accuracy(files, script, args),
            "overhead": lambda: overhead(script, args.rounds),
            "cost": lambda: cost(args.rounds),
            "memory": lambda: memory(args.rounds),
        }
        save(out, {name: parts[name]() for name in args.parts})


if __name__ == "__main__":
    torch.set_num_threads(1)
    as_a_rank(0.04, int(sys.argv[2])) if sys.argv[1:2] == ["rank"] else main()
