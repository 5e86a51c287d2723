"""What comparing a store with its source adds to the wait for a first batch, in a new process."""

import functools
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import arguments, interleave, jpegs_in, link_many, log, save, spread
from PIL import Image

import ppa
from ppa.building.input_table import LARGE_SOURCE_SAMPLES
from ppa.engine.workers.process_pool import run_in_subprocess

SIDE = 32
"""Of the stored pixels. Decoding takes the time, and small stores are quick to build."""


class Photos:
    """A hand-written dataset, whose items open their files."""

    def __init__(self, folder: str) -> None:
        self.paths = [str(path) for path in jpegs_in(Path(folder))]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(Image.open(self.paths[index]).convert("RGB").resize((SIDE, SIDE)))


def pipeline_on(folder: Path, hand_written: bool) -> ppa.Pipeline:
    if hand_written:
        return ppa.from_torch(Photos(str(folder)), quiet=True)
    stages = ["decode_image", {"resize": {"size": [SIDE, SIDE]}}]
    return ppa.Pipeline(source=ppa.Files(path=folder), stages=stages)


def seconds_to_open(folder: Path, hand_written: bool, store: Path, verify: bool) -> float:
    make, pipeline = ppa.Loader, pipeline_on(folder, hand_written)  # which imports torch
    warnings.filterwarnings("error", ".* its source")  # a check that gave up must not count
    started = time.perf_counter()
    next(iter(make(pipeline, store, workers=2, verify=verify)))
    return time.perf_counter() - started


def in_new_process(timed: Callable[[], float], _round: int) -> float:
    return run_in_subprocess(timed, "spawn")


def differences(seconds: np.ndarray, against: np.ndarray) -> dict[str, Any]:
    return {"median": float(np.median(seconds - against)), "rounds": (seconds - against).tolist()}


def compare(folder: Path, hand_written: bool, store: Path, rounds: int) -> dict[str, Any]:
    split = "packed" if hand_written else "resize"
    samples = len(ppa.build(pipeline_on(folder, hand_written), store, split=split, quiet=True))
    opening = functools.partial(seconds_to_open, folder, hand_written, store)
    timed = {
        key: functools.partial(in_new_process, functools.partial(opening, key == "checked"))
        for key in ("checked", "unchecked", "again")
    }
    seconds = {key: np.array(it) for key, it in interleave(timed, range(rounds)).items()}
    added, control = (differences(seconds[it], seconds["unchecked"]) for it in ("checked", "again"))
    log(f"{store.name}: {added['median']:.2f} s more, control {control['median']:.2f}")
    whole = spread(list(seconds["checked"]))
    return {"samples": samples, "first_batch_s": whole, "added_s": added, "control_s": control}


def main() -> None:
    args, found = arguments(__doc__, "opening").parse_args(), {}
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        scratch = Path(name).absolute()
        given = shutil.copytree(args.data, scratch / "given")  # links must stay on one disk
        folders = {
            "given": given,
            "largest_listed": link_many(jpegs_in(given), scratch / "listed", LARGE_SOURCE_SAMPLES),
            "large": link_many(jpegs_in(given), scratch / "large", 2 * LARGE_SOURCE_SAMPLES),
        }
        for size, folder in folders.items():
            for hand_written in (False, True):
                case = f"{size}_{'hand_written' if hand_written else 'files'}"
                found[case] = compare(folder, hand_written, scratch / case, args.rounds)
    save(args.out, {"cases": found})


if __name__ == "__main__":
    main()
