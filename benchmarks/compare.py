"""How often `ppa compare --fail-below 0.9` catches a real slow-down of 20%, and a false one."""

import contextlib
import functools
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import PIPELINES, arguments, interleave, log, paired, plain_loop, save

import ppa

THRESHOLD, SPEED, UNCHANGED = 0.9, 0.8, "unchanged"
SLOW_DOWNS = {
    # the stage, its option, a first guess at the amount, and the split that it slows most
    "work before decoding": ("first", "sines", 40_000, "none"),
    "work after augmenting": ("last", "sines", 6_000, "resize"),
    "a sleep before decoding": ("first", "sleep_us", 200, "none"),
}
_ANGLES = np.linspace(1, 2, 2**20)
_NEIGHBOR = """
import os, random, select, time, numpy
if os.fork():  # a profile takes its own descendants for its workers
    os._exit(0)
memory = numpy.ones(2**24)
while not select.select([0], [], [], random.uniform(0, 1))[0]:
    until = time.time() + random.uniform(0, 3)
    while time.time() < until:
        memory *= 1
"""


def planted(value: Any, sines: int = 0, sleep_us: int = 0) -> Any:
    """A stage that passes its value on, after work that is unlike the reference workload's."""
    np.sin(_ANGLES[:sines])
    if sleep_us:
        time.sleep(sleep_us / 1e6)
    return value


def pipeline_for(data: Path, side: str = UNCHANGED, amount: int = 0) -> ppa.Pipeline:
    """`images.yaml` between two stages that do nothing, except for the side's slow-down."""
    options: dict[str, dict[str, int]] = {"first": {}, "last": {}}
    if side != UNCHANGED:
        stage, option, *_ = SLOW_DOWNS[side]
        options[stage] = {option: amount}
    first, last = (ppa.Python(planted, name=name, **own) for name, own in options.items())
    images = ppa.load(PIPELINES["images"], data)
    return ppa.Pipeline(name="gate", source=images.source, stages=[first, *images.stages, last])


def size_slow_down(data: Path, side: str, store: Path) -> dict[str, Any]:
    """The amount that slows a `Loader` by 20%, and its speed with that, measured afresh."""
    *_, amount, split = SLOW_DOWNS[side]

    def timer(*slow_down: Any) -> Any:
        # From the store, more workers wait for the GIL, which would hide some of the planted work.
        options = {} if split == "none" else {"store": store, "workers": 1}
        loader = ppa.Loader(pipeline_for(data, *slow_down), **options)
        plain_loop(loader, 0.01)
        return functools.partial(plain_loop, loader, 0.25)

    def speed(rounds: int) -> dict[str, Any]:
        rates = interleave({UNCHANGED: unchanged, side: timer(side, amount)}, range(rounds))
        return paired(rates[side], rates[UNCHANGED])

    unchanged = timer()
    for rounds in (3, 5):
        amount = round(amount * (1 / SPEED - 1) / max(1 / speed(rounds)["median"] - 1, 0.05))
    return {"amount": amount, "split": split, "true_speed": speed(7)}


def neighbor() -> subprocess.Popen[bytes]:
    """Another program, which takes a core and memory's bandwidth in bursts until its input ends."""
    return subprocess.Popen([sys.executable, "-c", _NEIGHBOR], stdin=subprocess.PIPE)


def score(pairs: list[tuple[ppa.Run, ppa.Run]], side: str) -> dict[str, Any]:
    found = [ppa.compare(*pair, fail_below=THRESHOLD) for pair in pairs]
    scored = {"pairs": len(pairs), "fail": sum(not it.ok for it in found)}
    changes = [change for it in found for change in it.changes if change.ratio]
    if side == UNCHANGED:
        kinds = {kind: [it for it in changes if it.kind == kind] for kind in ("split", "stage")}
        kinds["strategy"] = [it for it in changes if it.cache]
        holding = {k: [it.verdict == "unclear" for it in own] for k, own in kinds.items()}
        return scored | {"intervals_that_hold_1": {k: np.mean(it) for k, it in holding.items()}}
    stage, *_, split = SLOW_DOWNS[side]
    ratios = [it.ratio for it in changes if (it.kind, it.name) == ("split", split)]
    named = sum(bool(it.slowed_stages) and it.slowed_stages[0].name == stage for it in found)
    return scored | {"name_the_stage": named, "median_ratio": statistics.median(ratios)}


def score_sides(runs: dict[str, list[ppa.Run]]) -> dict[str, dict[str, Any]]:
    pairs = {side: list(itertools.product(runs[UNCHANGED], runs[side])) for side in SLOW_DOWNS}
    pairs[UNCHANGED] = list(itertools.permutations(runs[UNCHANGED], 2))
    return {side: score(own, side) for side, own in pairs.items()}


def main() -> None:
    parser = arguments(__doc__, "compare")
    parser.add_argument("--budget", default="15s")
    parser.add_argument("--db", type=Path, help="keep the profiles in this file")
    args = parser.parse_args()
    runs: dict[str, list[ppa.Run]] = {side: [] for side in (UNCHANGED, *SLOW_DOWNS)}
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        store = Path(scratch, "store")
        ppa.build(pipeline_for(args.data), store, split="resize", quiet=True)
        sized = {side: size_slow_down(args.data, side, store) for side in SLOW_DOWNS}
        options = {"scratch": scratch, "db": args.db or Path(scratch, "results.duckdb")}
        for number in range(args.rounds):
            with neighbor() if number % 2 else contextlib.nullcontext():
                for side in random.Random(number).sample([UNCHANGED, *runs], len(runs) + 1):
                    log(f"round {number + 1}: {side}")
                    pipeline = pipeline_for(args.data, side, sized.get(side, {}).get("amount", 0))
                    run = ppa.profile(pipeline, budget=args.budget, quiet=True, **options)
                    runs[side].append(run)
    sides = {side: scored | sized.get(side, {}) for side, scored in score_sides(runs).items()}
    save(args.out, {"threshold": THRESHOLD, "budget": args.budget, "sides": sides})


if __name__ == "__main__":
    main()
