"""ppa beside a DataLoader and its peers, warm, on the recipes that people train with.

Run it with the Python that `make peers` sets up.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from augmentations.definitions import RECIPES
from common import (
    arguments,
    interleave,
    jpegs_in,
    link_many,
    log,
    paired,
    read_into_page_cache,
    save,
    spread,
)
from contender import Contender, first_batch_and_window, passes_over, started
from recipe_loaders import LOADERS, PEERS, Work
from recipe_tables import tables
from stored_pixels import write_pixels

import ppa
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.pipeline.splits import splits_of
from ppa.sources.dispatch import list_source

PACKAGES = ("albumentations", "nvidia-dali-cuda130", "timm")
RATIOS = [
    ("ppa_none", "dataloader"),
    ("ppa_best", "dataloader"),
    ("dataloader_pixels", "dataloader"),
    *(("ppa_best", peer) for peer in PEERS),
    ("ppa_best_again", "ppa_best"),
]


def contender(name: str, work: Work, env: dict[str, str] | None = None) -> Contender:
    return Contender("recipe_loaders", {"loader": name, **asdict(work)}, env)


def build_best_split(work: Work, folder: Path) -> tuple[str, str | None]:
    """The last split that freezes nothing random, and its store unless that split is `none`."""
    pipeline = ppa.from_torch(work.original(), quiet=True)
    samples = SampleIndex.from_source(pipeline, list_source(pipeline))
    inspected = inspect_stages(pipeline, samples, reruns=True)  # which finds what is random
    split = [it.name for it in splits_of(inspected) if it.objection is None][-1]
    if split == "none":
        return split, None
    ppa.build(pipeline, folder, split=split, quiet=True)
    return split, str(folder)


def first_use(work: Work, cache: Path) -> dict[str, float]:
    """Seconds from `from_torch` to the first batch, with no store, in a new process."""
    seconds = {}
    for state in ("empty_cache_s", "filled_cache_s"):
        env = {"NUMBA_CACHE_DIR": str(cache)}
        with contextlib.closing(contender("ppa_none", work, env)) as loader:
            seconds[state] = loader.first_batch()["first_batch_s"]
    return seconds | {"compiling_s": seconds["empty_cache_s"] - seconds["filled_cache_s"]}


def measure(work: Work, args: argparse.Namespace) -> dict[str, Any]:
    timings: dict[str, list[dict[str, float]]] = {name: [] for name in args.contenders}

    def rate(name: str, _round: int) -> float:
        timings[name].append(contenders[name].window(args.seconds))
        return timings[name][-1]["samples_per_s"]

    makers = {name: functools.partial(contender, name, work) for name in args.contenders}
    shapes = [[3, view.size, view.size] for view in work.recipe.views]
    with started(makers, first_batch_and_window) as (contenders, abouts):
        for name, about in abouts.items():
            assert (about["shapes"], about["dtype"]) == (shapes, "torch.float32"), name
        timed = {name: functools.partial(rate, name) for name in contenders}
        folders = [Path(it) for it in (work.photos, work.pixels, work.store) if it]
        refill = functools.partial(read_into_page_cache, *folders)
        rates = interleave(
            timed, range(args.rounds), refill, group=lambda name: name[: len("ppa_best")]
        )
        peaks = {name: it.peak_bytes() for name, it in contenders.items()}

    figures = {
        name: {
            "samples_per_s": spread(rates[name]),
            "cpu_us": statistics.median(it["cpu_us"] for it in timings[name]),
            "peak_bytes": peaks[name],
            "peak_to_dataloader": peaks[name] / peaks["dataloader"]
            if "dataloader" in peaks
            else None,
            "spread": abouts[name]["spread"],
        }
        for name in rates
    }
    ratios = {f"{a} ÷ {b}": paired(rates[a], rates[b]) for a, b in RATIOS if {a, b} <= set(rates)}
    peers = [name for name in PEERS if name in rates]
    best_peer = max(peers, key=lambda name: statistics.median(rates[name]), default=None)
    return {"best_peer": best_peer, "ratios": ratios, "contenders": figures}


def compare(work: Work, args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    split, store = None, None
    if any(name.startswith("ppa_best") for name in args.contenders):
        split, store = build_best_split(work, scratch / "store")
    if set(PEERS) & set(args.contenders) and not Path(work.pixels).exists():
        write_pixels(jpegs_in(Path(work.photos)), Path(work.pixels), work.recipe.resizes)
    found = {"split": split} | measure(replace(work, store=store), args)
    log("\n".join(f"  {name}: {it['median']:.2f}" for name, it in found["ratios"].items()))
    return found | {"first_use": first_use(work, scratch / "numba") if args.first_use else None}


def main() -> None:
    parser = arguments(__doc__, "recipes")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--contenders", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least that a window lasts")
    parser.add_argument(
        "--first-use",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time ppa's first batch with an empty cache of kernels",
    )
    args, results = parser.parse_args(), {}
    peers = {package: metadata.version(package) for package in PACKAGES}
    files = jpegs_in(args.data)
    sizes = {"batch_size": args.batch_size, "workers": args.workers}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        shared = Path(folder).resolve()
        photos = link_many(files, shared / "photos", len(files))  # which gives them a class folder
        for name in args.recipes:
            log(name)
            pixels = shared / ("resized" if RECIPES[name].resizes else "decoded")
            work = Work(
                name, str(photos), str(pixels), None, passes=passes_over(len(files)), **sizes
            )
            with tempfile.TemporaryDirectory(dir=shared) as scratch:
                results[name] = compare(work, args, Path(scratch))
    save(args.out, sizes | {"photos": len(files), "peers": peers, "recipes": results})
    print(tables(results))


if __name__ == "__main__":
    main()
