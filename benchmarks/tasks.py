"""ppa beside a DataLoader that runs the usual code, warm: segmentation, detection, video and text.

Every exact split is timed, and so is the one that a profile picks.
"""

import argparse
import contextlib
import functools
import importlib
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common import SPECS, arguments, interleave, log, paired, read_into_page_cache, save, spread
from contender import Contender, started
from epochs import Epochs

import ppa
from ppa.pipeline.splits import splits_of


class Task(NamedTuple):
    """How a `task_NAME.py` is run."""

    spec: str
    batch_size: int
    small_split: str
    """One whose store still fits on the disk at ten times the samples."""


TASKS = {
    "segmentation": Task("segmentation", 16, "packed"),
    "detection": Task("detection", 8, "packed"),
    "video": Task("video", 8, "packed"),
    "tokens": Task("language-model", 32, "pack_tokens"),
}
MEMORY_READINGS, MEMORY_SECONDS = 8, 3.0


def pipeline_of(task: str, data: Path) -> ppa.Pipeline:
    module = importlib.import_module(f"task_{task}")
    return getattr(module, "pipeline", functools.partial(ppa.load, SPECS[TASKS[task].spec]))(data)


def _counted(batches: Iterable[Any]) -> Iterator[list[range]]:
    """For each batch, something of its length. Every field has a row for each sample."""
    for batch in batches:
        yield [range(len(next(iter(batch.values() if isinstance(batch, dict) else batch))))]


def open_epochs(task: str, data: str, workers: int, options: dict[str, Any] | None) -> Epochs:
    """A `ppa.Loader` with these options, or with None the stock loader."""
    module, batch_size = importlib.import_module(f"task_{task}"), TASKS[task].batch_size
    if options is None:
        stock = module.stock_loader(Path(data), batch_size, workers)
        return Epochs(lambda: _counted(stock), stock.prefetch_factor * workers)
    options = {"batch_size": batch_size, "workers": workers} | options
    loader = ppa.Loader(pipeline_of(task, Path(data)), **options)
    return Epochs(lambda: _counted(loader), 4 * workers + 2)


def profiles_pick(task: str, pipeline: ppa.Pipeline, folder: Path, workers: int) -> ppa.Strategy:
    options = {"batch_size": TASKS[task].batch_size, "scratch": folder, "db": folder / "ppa.duckdb"}
    run = ppa.profile(pipeline, quiet=True, **options)
    return ppa.recommend(run, cpus=workers, exact=True).best.strategy


def contender(task: str, data: Path, workers: int, options: dict[str, Any] | None) -> Contender:
    return Contender("tasks", {"task": task, "data": data, "workers": workers, "options": options})


def memory_over_epochs(make: Callable[[], Contender]) -> list[int]:
    """After each of some windows, which last several epochs."""
    with contextlib.closing(make()) as loader:
        return [
            loader.window(MEMORY_SECONDS) and loader.peak_bytes() for _ in range(MEMORY_READINGS)
        ]


def memory_by_size(task: str, args: argparse.Namespace, folder: Path) -> dict[str, int]:
    """By the number of samples, the memory after a whole epoch."""
    module, peaks = importlib.import_module(f"task_{task}"), {}
    for times in (1, 10):
        data = module.make_data(args.data, folder / f"data-{times}", times)
        pipeline, split = pipeline_of(task, data), TASKS[task].small_split
        store = ppa.build(pipeline, folder / f"store-{times}", split=split, quiet=True)
        with contextlib.closing(contender(task, data, args.workers, {"store": store.path})) as it:
            peaks[f"{len(store):,}"] = it.epoch() and it.peak_bytes()
    return peaks


def compare(task: str, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    data = importlib.import_module(f"task_{task}").make_data(args.data, folder / "data")
    pipeline = pipeline_of(task, data)
    pick = profiles_pick(task, pipeline, folder, args.workers)
    loaders: dict[str, dict[str, Any] | None] = {"dataloader": None, "none": {"store": None}}
    for split in (it.name for it in splits_of(pipeline)[1:] if not (it.freezes or it.unstorable)):
        store = ppa.build(pipeline, folder / split, split=split, quiet=True)
        loaders[split] = {"store": store.path}
    picked = loaders[pick.split]
    if pick.codec != "none":
        picked = {"store": ppa.build(pipeline, folder / "pick", strategy=pick, quiet=True).path}
    reading = {"workers": pick.workers, "executor": pick.executor, "shuffle": pick.shuffle}
    loaders["pick"] = loaders["pick_again"] = picked | reading
    makers = {
        name: functools.partial(contender, task, data, args.workers, options)
        for name, options in loaders.items()
    }
    with started(makers, lambda it: it.epoch()) as (contenders, _):
        timed = {
            name: lambda _, it=it: it.window(args.seconds)["samples_per_s"]
            for name, it in contenders.items()
        }
        rates = interleave(timed, range(args.rounds), lambda: read_into_page_cache(folder))
        peaks = {name: it.peak_bytes() for name, it in contenders.items()}
    splits = [name for name in rates if name not in ("dataloader", "pick", "pick_again")]
    best = max(splits, key=lambda name: statistics.median(rates[name]))
    pairs = [(best, "dataloader"), ("none", "dataloader"), ("pick", best), ("pick_again", "pick")]
    return {
        "best": best,
        "pick": pick.strategy_id,
        "ratios": {f"{a} ÷ {b}": paired(rates[a], rates[b]) for a, b in pairs},
        "samples_per_s": {name: spread(values) for name, values in rates.items()},
        "peak_bytes": peaks,
        "bytes_over_epochs": memory_over_epochs(makers[best]),
    }


def main() -> None:
    parser = arguments(__doc__, "tasks", "the test data: a folder with coco/, video/ and html/")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0, help="the least that a window lasts")
    args, results = parser.parse_args(), {}
    for task in args.tasks:
        log(task)
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            results[task] = found = compare(task, args, Path(folder).resolve())
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            found["bytes_by_samples"] = memory_by_size(task, args, Path(folder).resolve())
        print(f"{task}: the profile picked {found['pick']}")
        for name, ratio in found["ratios"].items():
            print(f"  {name}: {ratio['median']:.2f} ({ratio['low']:.2f}–{ratio['high']:.2f})")
        for name, rate in found["samples_per_s"].items():
            print(
                f"  {name}: {rate['median']:,.0f} samples/s, {found['peak_bytes'][name] >> 20} MiB"
            )
        print(f"  MiB over epochs: {[size >> 20 for size in found['bytes_over_epochs']]}")
        for samples, size in found["bytes_by_samples"].items():
            print(f"  {size >> 20} MiB with {samples} samples", flush=True)
    save(args.out, {"workers": args.workers, "tasks": results})


if __name__ == "__main__":
    main()
