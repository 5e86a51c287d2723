"""ppa beside a DataLoader that runs the usual code, warm: segmentation, detection, video and text.

Every exact split is timed, and so is the one that a profile picks.
"""

import argparse
import contextlib
import functools
import importlib
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common import SPECS, arguments, interleave, log, paired, read_into_page_cache, save, spread
from contender import Contender, started
from epochs import Epochs

import ppa
from ppa.pipeline.splits import splits_of

TASKS = {
    "segmentation": ("segmentation", 16),
    "detection": ("detection", 8),
    "video": ("video", 8),
    "tokens": ("language-model", 32),
}
"""For each `task_NAME.py`, its bundled spec and its batch size."""
MEMORY_EPOCHS = 6


def pipeline_of(task: str, data: Path) -> ppa.Pipeline:
    module = importlib.import_module(f"task_{task}")
    return getattr(module, "pipeline", functools.partial(ppa.load, SPECS[TASKS[task][0]]))(data)


def _counted(batches: Iterable[Any]) -> Iterator[list[range]]:
    """For each batch, something of its length. Every field has a row for each sample."""
    for batch in batches:
        yield [range(len(next(iter(batch.values() if isinstance(batch, dict) else batch))))]


def open_epochs(task: str, data: str, store: str | None, name: str, workers: int) -> Epochs:
    batch_size, stock = TASKS[task][1], name == "dataloader"
    if stock:
        loader = importlib.import_module(f"task_{task}").stock_loader(
            Path(data), batch_size, workers
        )
    else:
        pipeline = pipeline_of(task, Path(data))
        own = None if name.startswith("pick") else workers  # a pick has its own number
        loader = ppa.Loader(pipeline, store, batch_size=batch_size, workers=own)
    return Epochs(lambda: _counted(loader), 2 * workers if stock else 4 * workers + 2)


def profiles_pick(task: str, pipeline: ppa.Pipeline, folder: Path, workers: int) -> ppa.Strategy:
    options = {"batch_size": TASKS[task][1], "scratch": folder, "db": folder / "ppa.duckdb"}
    run = ppa.profile(pipeline, quiet=True, **options)
    return ppa.recommend(run, cpus=workers, exact=True).best.strategy


def memory_by_epoch(maker: Any) -> list[int]:
    with contextlib.closing(maker()) as loader:
        return [loader.epoch() and loader.peak_bytes() for _ in range(MEMORY_EPOCHS)]


def compare(task: str, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    data = importlib.import_module(f"task_{task}").make_data(args.data, folder / "data")
    pipeline = pipeline_of(task, data)
    pick = profiles_pick(task, pipeline, folder, args.workers)
    stores: dict[str, Path | None] = {"dataloader": None, "none": None}
    for split in (it.name for it in splits_of(pipeline)[1:] if it.objection is None):
        stores[split] = ppa.build(pipeline, folder / split, split=split, quiet=True).path
    if pick.split != "none":
        ppa.build(pipeline, folder / "pick", strategy=pick, quiet=True)
    stores["pick"] = stores["pick_again"] = None if pick.split == "none" else folder / "pick"

    def contender(name: str) -> Contender:
        setup = {"task": task, "data": data, "store": stores[name], "workers": args.workers}
        return Contender("tasks", setup | {"name": name})

    makers = {name: functools.partial(contender, name) for name in stores}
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
        "pick": str(pick),
        "ratios": {f"{a} ÷ {b}": paired(rates[a], rates[b]) for a, b in pairs},
        "samples_per_s": {name: spread(values) for name, values in rates.items()},
        "peak_bytes": peaks,
        "bytes_by_epoch": memory_by_epoch(makers[best]),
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
        print(f"{task}: the profile picked {found['pick']}")
        for name, ratio in found["ratios"].items():
            print(f"  {name}: {ratio['median']:.2f} ({ratio['low']:.2f}–{ratio['high']:.2f})")
        for name, rate in found["samples_per_s"].items():
            print(
                f"  {name}: {rate['median']:,.0f} samples/s, {found['peak_bytes'][name] >> 20} MiB"
            )
        print(f"  MiB after each epoch: {[size >> 20 for size in found['bytes_by_epoch']]}")
    save(args.out, {"workers": args.workers, "tasks": results})


if __name__ == "__main__":
    main()
