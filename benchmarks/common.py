"""What the benchmarks share: interleaved rounds, paired ratios, and the results file."""

import argparse
import datetime
import json
import os
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppa import machine
from ppa.stats import median_with_interval

K = TypeVar("K", bound=Hashable)

ROOT = Path(__file__).resolve().parent.parent
SPECS = {path.stem: path for path in sorted((ROOT / "pipelines").glob("*.yaml"))}
PIPELINES = {name: SPECS[name] for name in ("images", "imagenet")}
FOLDER_FILES = 10_000


def arguments(
    description: str | None, name: str, data: str | None = "a folder of JPEGs"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help=data)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", default=".", help="a folder on a real disk")
    parser.add_argument("--out", type=Path, default=ROOT / "bench_results" / f"{name}.json")
    return parser


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def jpegs_in(folder: Path) -> list[Path]:
    return sorted(it for it in folder.rglob("*") if it.suffix.lower() in (".jpg", ".jpeg"))


def link_many(files: list[Path], folder: Path, count: int) -> Path:
    """Hard links, which take no room and are still files to whoever lists and opens them."""
    for number in range(count):
        if number % FOLDER_FILES == 0:
            (inner := folder / f"c{number // FOLDER_FILES:03d}").mkdir(parents=True)
        os.link(files[number % len(files)], f"{inner}/{number:07d}.jpg")
    return folder


def read_into_page_cache(*folders: Path) -> None:
    buffer = bytearray(2**20)
    for path in (it for folder in folders for it in folder.rglob("*") if it.is_file()):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def plain_loop(loader: Iterable[Any], seconds: float, _round: int = 0) -> float:
    """Samples a second over whole epochs, each with its start."""
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        samples += sum(len(batch["image"]) for batch in loader)
    return samples / elapsed


def interleave(
    contenders: Mapping[K, Callable[[int], float]],
    rounds: range,
    before_round: Callable[[], None] = lambda: None,
    group: Callable[[K], Hashable] = lambda name: None,
) -> dict[K, list[float]]:
    """Each contender's rate in each round. Every round runs them all, in a new order.

    Those of one `group` run next to each other, so that less drift falls between them.
    """
    rates: dict[K, list[float]] = {name: [] for name in contenders}
    for number in rounds:
        log(f"round {number + 1}: {len(contenders)} contenders")
        before_round()
        order = random.Random(number).sample(list(contenders), len(contenders))
        groups = [group(name) for name in order]
        for name in sorted(order, key=lambda name: groups.index(group(name))):
            rates[name].append(contenders[name](number))
    return rates


def spread(values: list[float]) -> dict[str, Any]:
    """The median and its 90% interval, beside every round's value."""
    return dict(zip(("median", "low", "high"), median_with_interval(values), strict=True)) | {
        "rounds": values
    }


def paired(rates: list[float], against: list[float]) -> dict[str, Any]:
    return spread([rate / other for rate, other in zip(rates, against, strict=True)])


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save(out: Path, results: dict[str, Any]) -> None:
    about = {
        "date": datetime.date.today().isoformat(),
        "cpu": machine.cpu_model(),
        "cpus": machine.usable_cpus(),
        "system": platform.system(),
        "versions": machine.library_versions(),
    }
    out.parent.mkdir(exist_ok=True)
    out.write_text(json.dumps(_rounded(about | results), indent=1) + "\n")
    log(f"wrote {out}")


def error_summary(errors: Iterable[float]) -> dict[str, float]:
    """Of relative errors. The geometric mean flatters, so it never stands alone."""
    errors = [abs(float(it)) for it in errors]
    geometric = statistics.geometric_mean(max(it, 1e-4) for it in errors)
    return {"mean": statistics.fmean(errors), "geometric_mean": geometric, "worst": max(errors)}
