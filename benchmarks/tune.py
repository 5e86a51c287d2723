"""How long a second run waits from `ppa.tune` to its first batch, and on what."""

import functools
import importlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import arguments, interleave, jpegs_in, log, paired, save, spread

import ppa
from ppa.engine.workers.process_pool import run_in_subprocess

CASES = ("image_folder", "hand_written", "tensors")
"""The last is one for which the original may well be kept."""


class Photos:
    def __init__(self, paths: list[str], transform: Callable[[Any], Any]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        return self.transform(Image.open(self.paths[index]).convert("RGB")), index % 10


def dataloader(case: str, data: Path) -> Any:
    import torch
    from torchvision import datasets, transforms

    if case == "tensors":
        rows = torch.utils.data.TensorDataset(torch.zeros(10_000, 32), torch.arange(10_000))
        return torch.utils.data.DataLoader(rows, 128, shuffle=True)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*steps, transforms.ToTensor()])
    photos: Any = Photos(list(map(str, jpegs_in(data))), transform)
    if case == "image_folder":
        photos = datasets.ImageFolder(data, transform)
    return torch.utils.data.DataLoader(photos, 32, shuffle=True, num_workers=2)


def seconds_to_first_batch(case: str, data: Path, budget: str, store: Path | None) -> float:
    loader = dataloader(case, data)
    started = time.perf_counter()
    next(iter(ppa.tune(loader, store, budget=budget, quiet=True) if store else loader))
    return time.perf_counter() - started


def seconds_by_step(case: str, data: Path) -> dict[str, float]:
    """The two steps that come before a store is opened, timed apart."""
    from ppa.tuning.collector import garbage_collection

    loader = dataloader(case, data)
    with garbage_collection(enabled=False):
        started = time.perf_counter()
        importlib.import_module("ppa.tuning.tune")
        imported = time.perf_counter()
        ppa.from_torch(loader, quiet=True)
        return {"importing_s": imported - started, "comparing_s": time.perf_counter() - imported}


def in_new_process(timed: Callable[[], Any], _round: int = 0) -> Any:
    return run_in_subprocess(timed, "spawn")


def measure(case: str, data: Path, store: Path, rounds: int, budget: str) -> dict[str, Any]:
    start = functools.partial(seconds_to_first_batch, case, data, budget)
    first_s = in_new_process(functools.partial(start, store))
    stores = {"tuned": store, "again": store, "original": None}
    timed = {
        name: functools.partial(in_new_process, functools.partial(start, folder))
        for name, folder in stores.items()
    }
    seconds = interleave(timed, range(rounds))
    steps = [in_new_process(functools.partial(seconds_by_step, case, data)) for _ in range(rounds)]
    log(f"{case}: {first_s:.0f} s at first, and then {spread(seconds['tuned'])['median']:.2f} s")
    return {
        "has_store": any(store.glob("*/manifest.json")),
        "first_run_s": first_s,
        "second_run_s": spread(seconds["tuned"]),
        "original_s": spread(seconds["original"]),
        "control": paired(seconds["again"], seconds["tuned"]),
        **{name: spread([it[name] for it in steps]) for name in steps[0]},
    }


def main() -> None:
    parser = arguments(__doc__, "tune", "a folder of class folders of JPEGs")
    parser.add_argument("--budget", default="60s", help="of each first run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        found = {
            it: measure(it, args.data, Path(scratch, it), args.rounds, args.budget) for it in CASES
        }
    save(args.out, {"cases": found})


if __name__ == "__main__":
    main()
