"""What checking each value at its first read adds to ten epochs from a warm store."""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

from common import PIPELINES, arguments, interleave, log, paired, save, spread

import ppa

EPOCHS = 10
STORES = {"images": "resize", "imagenet": "decode_image"}
"""Each pipeline's split. Stored pixels load fastest, so there a checksum weighs most."""


def seconds_for_epochs(pipeline: ppa.Pipeline, store: Path, verify: bool, _round: int) -> float:
    """With a new loader, which has checked nothing yet. `opening.py` times making it."""
    loader = ppa.Loader(pipeline, store, workers=2, verify=verify)
    started = time.perf_counter()
    for _ in range(EPOCHS):
        for _batch in loader:
            pass
    return time.perf_counter() - started


def compare(name: str, data: Path, scratch: Path, rounds: int) -> dict[str, Any]:
    pipeline = ppa.load(PIPELINES[name], data)
    store = ppa.build(pipeline, scratch / name, split=STORES[name], quiet=True)
    timed = {
        key: functools.partial(seconds_for_epochs, pipeline, scratch / name, key == "checked")
        for key in ("checked", "unchecked", "again")
    }
    interleave(timed, range(1))
    seconds = interleave(timed, range(rounds))
    ratio = paired(seconds["checked"], seconds["unchecked"])
    control = paired(seconds["again"], seconds["unchecked"])
    log(f"{name}: {ratio['median']:.3f} times as long, control {control['median']:.3f}")
    return {
        "split": STORES[name],
        "samples": len(store),
        "unchecked_s": spread(seconds["unchecked"]),
        "time_ratio": ratio,
        "control": control,
    }


def main() -> None:
    args = arguments(__doc__, "checksums").parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        found = {name: compare(name, args.data, Path(scratch), args.rounds) for name in STORES}
    save(args.out, {"epochs": EPOCHS, "pipelines": found})


if __name__ == "__main__":
    main()
