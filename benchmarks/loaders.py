"""ppa beside its peers on the same work: shuffled float32 batches of 64, warm and cold.

Run it with the Python that `make peers` sets up.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from common import PIPELINES, ROOT, arguments, interleave, log, paired, save, spread
from contender import Contender
from peers import PEERS

import ppa

SECONDS = 2.0
FOLDER = ROOT / ".venv" / "pillow-simd"
PACKAGES = ("nvidia-dali-cuda130", "ffcv", "litdata", "webdataset")
RATIOS = [
    *(("ppa_best", peer) for peer in PEERS),
    *(("ppa_none", peer) for peer in PEERS if "pixels" not in peer),
    ("ppa_best", "ppa_best_one_worker"),
    ("ppa_none", "ppa_none_one_worker"),
    ("ppa_best_float16", "ppa_best"),
    ("ppa_best_uint8", "ppa_best"),
    ("ppa_best_again", "ppa_best"),
    ("profile_reports", "ppa_best"),
]


def setups(store: Path) -> dict[str, dict[str, Any]]:
    def stored(**options: Any) -> dict[str, Any]:
        return {"folder": store, "loader": {"store": store, **options}}

    return {name: {"peer": name} for name in PEERS} | {
        "ppa_none": {"loader": {}},
        "ppa_none_one_worker": {"loader": {}, "workers": 1},
        "ppa_best": stored(),
        "ppa_best_again": stored(),
        "ppa_best_one_worker": stored() | {"workers": 1},
        "ppa_best_float16": stored(dtype="float16", channels_last=True),
        "ppa_best_uint8": stored(dtype="uint8", channels_last=True),
    }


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
    timings: dict[tuple[str, bool], list[dict[str, float]]] = {}

    def rate(key: str, cold: bool, _round: int) -> float:
        timing = contenders[key].time(0 if cold else SECONDS, cold)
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

    with contextlib.ExitStack() as stack:
        contenders = {}
        for key, setup in setups(store.path).items():
            log(f"{name}: starting {key}")
            work = {"pipeline": name, "data": args.data, "folder": scratch / key}
            side = str(FOLDER) if key.endswith("simd") else None
            contenders[key] = Contender(work | {"workers": args.workers} | setup, side)
            stack.callback(contenders[key].close)
        if "post" not in contenders["dataloader_simd"].about["pillow"]:
            raise SystemExit(f"{FOLDER} has no Pillow-SIMD. Run `make peers`.")
        timed = {key: functools.partial(rate, key, False) for key in contenders}
        timed["profile_reports"] = reported
        warm = interleave(timed, rounds, group=lambda key: key[: len("ppa_best")])
        peaks = {key: contender.peak_bytes() for key, contender in contenders.items()}
        plain = [*PEERS, "ppa_none", "ppa_best", "ppa_best_again"]
        cold = interleave({key: functools.partial(rate, key, True) for key in plain}, rounds)

    return {
        "samples": len(store),
        "best": best.strategy_id,
        "warm_ratios": ratios(warm),
        "cold_ratios": ratios(cold),
        "contenders": {
            key: contender.about
            | {
                "warm": spread(warm[key]),
                "cold": spread(cold[key]) if key in cold else None,
                "from_storage": median(key, True, "from_storage"),
                "cpu_us": median(key, False, "cpu_us"),
                "peak_bytes": peaks[key],
            }
            for key, contender in contenders.items()
        },
    }


def main() -> None:
    parser = arguments(__doc__, "loaders")
    parser.add_argument("--workers", type=int, default=2)
    args, results = parser.parse_args(), {}
    peers = {package: metadata.version(package) for package in PACKAGES}
    for name in PIPELINES:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            results[name] = compare(name, args, Path(scratch).resolve())
    save(args.out, {"workers": args.workers, "peers": peers, "pipelines": results})


if __name__ == "__main__":
    main()
