"""How truly a watch measures a job, and what it costs."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from common import arguments, interleave, jpegs_in, log, paired, save, spread
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import ppa

BATCH, SIDE, STEPS = 16, 48, 100
FAULTS = {
    # workers, seconds of sleep for a batch
    "a short sleep": (0, 0.005),
    "a long sleep": (0, 0.06),
    "a slow worker": (1, 0.08),
    "JPEG decoding": (0, 0.0),
}
LATE_RANK = "one slow rank of two"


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
            return self.ready
        own = (self.files[(index * BATCH + n) % len(self.files)] for n in range(BATCH))
        return torch.stack([self.prepare(Image.open(file).convert("RGB")) for file in own])


def network() -> nn.Module:
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model: nn.Module, dataset: Batches, workers: int = 0) -> dict[str, float]:
    """By the job's own stopwatch, after its first step."""
    optimizer, moments = torch.optim.SGD(model.parameters(), 1e-4), []
    for batch in DataLoader(dataset, None, num_workers=workers):
        arrived = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        moments.append((arrived, time.perf_counter()))
    seconds, working = moments[-1][1] - moments[0][1], sum(b - a for a, b in moments[1:])
    return {"share": 1 - working / seconds, "rate": BATCH * (STEPS - 1) / seconds}


def as_a_rank(sleep_s: float) -> None:
    """The slow job under watch, and straight after it the fixed one, twice."""
    torch.distributed.init_process_group("gloo")
    model, rank = nn.parallel.DistributedDataParallel(network()), torch.distributed.get_rank()
    with ppa.watch(db=f"rank{rank}.duckdb", quiet=True):
        slow = train(model, Batches(sleep_s * rank))
    fixed = [2 * train(model, Batches())["rate"] for _ in range(2)]
    Path(f"rank{rank}.json").write_text(json.dumps([slow["share"], *fixed]))
    torch.distributed.destroy_process_group()


def one_case(name: str, files: list[Path]) -> tuple[Any, float, float, float]:
    """What the watch found, the true share of waiting, and the fixed job's rate twice."""
    if name == LATE_RANK:
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        subprocess.run([*torchrun, __file__, "rank"], env=environment, check=True)
        pace = ppa.merge("rank0.duckdb", "rank1.duckdb").pace
        return pace, *json.loads(Path("rank1.json").read_text())
    (workers, sleep_s), model = FAULTS[name], network()
    with ppa.watch(quiet=True) as watching:
        slow = train(model, Batches(sleep_s, None if sleep_s else files), workers)
    fixed = [train(model, Batches(), workers)["rate"] for _ in range(2)]
    return watching.diagnosis.pace, slow["share"], *fixed


def accuracy(files: list[Path], rounds: int) -> dict[str, Any]:
    cases = {name: functools.partial(one_case, name, files) for name in (*FAULTS, LATE_RANK)}
    found = interleave({k: lambda _, case=case: case() for k, case in cases.items()}, range(rounds))
    results = {}
    for name, outcomes in found.items():
        paces, shares, fixed, again = zip(*outcomes, strict=True)
        points = [100 * (pace.data_share - it) for pace, it in zip(paces, shares, strict=True)]
        results[name] = {
            "true_share": statistics.median(shares),
            "error_points": {"median": statistics.median(points), "rounds": points},
            "predicted_to_fixed": paired(
                [it.samples_per_s_without_input_wait for it in paces], fixed
            ),
            "control": paired(again, fixed),
        }
    return results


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
    args = parser.parse_args()
    files, out = jpegs_in(args.data.absolute()), args.out.absolute()
    with tempfile.TemporaryDirectory(dir=os.path.abspath(args.scratch)) as folder:
        os.chdir(folder)
        results = {"accuracy": accuracy(files, args.rounds), "cost": cost(args.rounds)}
        save(out, results | {"memory": memory(args.rounds)})


if __name__ == "__main__":
    torch.set_num_threads(1)
    as_a_rank(0.04) if sys.argv[1:] == ["rank"] else main()
