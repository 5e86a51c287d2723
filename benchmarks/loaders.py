"""ppa beside its peers on the same work: shuffled float32 batches of 64, warm and cold.

A warm epoch goes over the photographs again and again, to 20,000 samples, so that every loader's
copy of them stays in the page cache. A cold epoch goes over them once.

Run it with the Python that `make peers` sets up.
"""

import argparse
import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from common import (
    PIPELINES,
    ROOT,
    arguments,
    interleave,
    jpegs_in,
    log,
    paired,
    read_into_page_cache,
    save,
    spread,
)
from contender import Contender, first_batch_and_window, passes_over, started
from peers import PEERS

import ppa

FOLDER = ROOT / ".venv" / "pillow-simd"
PACKAGES = ("nvidia-dali-cuda130", "ffcv", "litdata", "webdataset")
COLD = [*PEERS, "ppa_none", "ppa_packed", "ppa_best", "ppa_best_again"]
RATIOS = [
    *(("ppa_best", peer) for peer in PEERS),
    *(("ppa_none", peer) for peer in PEERS if "pixels" not in peer),
    ("ppa_packed", "dali"),
    ("dataloader_pixels", "dataloader"),
    ("ppa_best", "ppa_best_one_worker"),
    ("ppa_none", "ppa_none_one_worker"),
    ("ppa_best_float16", "ppa_best"),
    ("ppa_best_uint8", "ppa_best"),
    ("ppa_best_again", "ppa_best"),
    ("profile_reports", "ppa_best"),
]


def setups(store: Path, packed: Path) -> dict[str, dict[str, Any]]:
    def stored(**options: Any) -> dict[str, Any]:
        return {"folder": store, "loader": {"store": store, **options}}

    return {name: {"peer": name} for name in PEERS} | {
        "ppa_none": {"loader": {}},
        "ppa_none_one_worker": {"loader": {}, "workers": 1},
        "ppa_packed": {"folder": packed, "loader": {"store": packed}},
        "ppa_best": stored(),
        "ppa_best_again": stored(),
        "ppa_best_one_worker": stored() | {"workers": 1},
        "ppa_best_float16": stored(dtype="float16", channels_last=True),
        "ppa_best_uint8": stored(dtype="uint8", channels_last=True),
    }


def start(key: str, setup: dict[str, Any]) -> Contender:
    if not key.endswith("simd"):
        return Contender("peers", setup)
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    return Contender("peers", setup, {"PYTHONPATH": path})


def ratios(rates: dict[str, list[float]]) -> dict[str, Any]:
    found = {f"{a} ÷ {b}": paired(rates[a], rates[b]) for a, b in RATIOS if {a, b} <= set(rates)}
    log("\n".join(f"  {name}: {ratio['median']:.2f}" for name, ratio in found.items()))
    return found


def compare(name: str, args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    pipeline, rounds = ppa.load(PIPELINES[name], args.data), range(args.rounds)
    profile = functools.partial(
        ppa.profile,
        pipeline,
        workers=args.workers,
        cache="warm",
        scratch=scratch,
        db=scratch / "results.duckdb",
        quiet=True,
    )
    best = ppa.recommend(profile(budget="20s")).best
    store = ppa.build(pipeline, scratch / "store", strategy=best, quiet=True)
    packed = ppa.build(pipeline, scratch / "packed", split="packed", quiet=True)
    passes = passes_over(len(jpegs_in(args.data)))
    work = {"pipeline": name, "data": args.data, "workers": args.workers}
    chosen = {
        key: work | {"folder": scratch / key} | setup
        for key, setup in setups(store.path, packed.path).items()
        if not args.contenders or key in args.contenders
    }
    timings: dict[tuple[str, bool], list[dict[str, float]]] = {}

    def makers(keys: Iterable[str], passes: int) -> dict[str, Callable[[], Contender]]:
        return {it: functools.partial(start, it, chosen[it] | {"passes": passes}) for it in keys}

    def rate(key: str, cold: bool, _round: int) -> float:
        if cold:
            own = Path(chosen[key]["folder"])
            timing = contenders[key].cold_epoch(own if any(own.iterdir()) else args.data.resolve())
        else:
            timing = contenders[key].window(args.seconds)
        timings.setdefault((key, cold), []).append(timing)
        return timing["samples_per_s"]

    def reported(number: int) -> float:
        run = profile(
            budget="8s", splits=[best.split], codecs=[best.codec], samples=500, seed=number
        )
        return ppa.recommend(run).best.samples_per_s

    def median(key: str, cold: bool, figure: str) -> float | None:
        found = timings.get((key, cold))
        return statistics.median(timing[figure] for timing in found) if found else None

    with started(makers(chosen, passes), first_batch_and_window) as (contenders, abouts):
        for key, about in abouts.items():
            assert about["shapes"] == [[3, 224, 224]], key
            if key.endswith("simd") and "post" not in about["pillow"]:
                raise SystemExit(f"{FOLDER} has no Pillow-SIMD. Run `make peers`.")
        timed = {key: functools.partial(rate, key, False) for key in contenders}
        if not args.contenders:
            timed["profile_reports"] = reported
        refill = functools.partial(read_into_page_cache, args.data, scratch)
        warm = interleave(timed, rounds, refill, group=lambda key: key[: len("ppa_best")])
        peaks = {key: contender.peak_bytes() for key, contender in contenders.items()}
    plain = [key for key in COLD if key in chosen]
    with started(makers(plain, 1), Contender.epoch) as (contenders, _):
        cold = interleave({key: functools.partial(rate, key, True) for key in plain}, rounds)

    return {
        "samples": len(store),
        "warm_epoch_samples": passes * len(store),
        "best": best.strategy_id,
        "warm_ratios": ratios(warm),
        "cold_ratios": ratios(cold),
        "contenders": {
            key: about
            | {
                "warm": spread(warm[key]),
                "cold": spread(cold[key]) if key in cold else None,
                "from_storage": median(key, True, "from_storage"),
                "warm_read_bytes": median(key, False, "read_bytes"),
                "cpu_us": median(key, False, "cpu_us"),
                "peak_bytes": peaks[key],
            }
            for key, about in abouts.items()
        },
    }


def main() -> None:
    parser = arguments(__doc__, "loaders")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least that a window lasts")
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--contenders", nargs="+", choices=setups(Path(), Path()))
    args, results = parser.parse_args(), {}
    peers = {package: metadata.version(package) for package in PACKAGES}
    for name in args.pipelines:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            results[name] = compare(name, args, Path(scratch).resolve())
    save(args.out, {"workers": args.workers, "peers": peers, "pipelines": results})


if __name__ == "__main__":
    main()
