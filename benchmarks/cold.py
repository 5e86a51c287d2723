"""How much of the disk's bandwidth a cold epoch gets, and how soon the first batch comes."""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import PIPELINES, arguments, interleave, jpegs_in, link_many, log, paired, save, spread

import ppa
from ppa.profiling.local_probes import probe_store
from ppa.profiling.page_cache import evict

SAMPLES = 4000
STORES = [("images", "resize"), ("images", "normalize"), ("imagenet", "decode_image")]
FIRST_BATCH = """
import sys, time, torch, ppa
pipeline = ppa.load(*sys.argv[1:3])
started = time.perf_counter()
next(iter(ppa.Loader(pipeline, sys.argv[3] or None, workers=2)))
print(time.perf_counter() - started)
"""


def probed(scratch: Path, _round: int) -> float:
    """As a profile of the default budget finds it."""
    probes = probe_store(scratch, 0.1, 2**30)
    return max(it.bytes_per_s for it in probes if it.pattern == "sequential" and it.verified)


def epoch(loader: ppa.Loader, store: ppa.Store, cold: bool, _round: int) -> float:
    """In bytes of the store a second."""
    if cold:
        evict(store.shard_paths)
    else:
        sum(1 for _ in loader)
    started = time.perf_counter()
    sum(1 for _ in loader)
    return store.bytes_total / (time.perf_counter() - started)


def bandwidth(name: str, split: str, data: Path, scratch: Path, rounds: int) -> dict[str, Any]:
    pipeline = ppa.load(PIPELINES[name], data)
    store = ppa.build(pipeline, scratch / "store", split=split, overwrite=True, quiet=True)
    loaders = {it: ppa.Loader(pipeline, store, cache=it, workers=2) for it in ("cold", "warm")}
    contenders = {
        "probe": functools.partial(probed, scratch),
        "probe_again": functools.partial(probed, scratch),
        "cold": functools.partial(epoch, loaders["cold"], store, True),
        "cold_through_page_cache": functools.partial(epoch, loaders["warm"], store, True),
        "warm": functools.partial(epoch, loaders["warm"], store, False),
    }
    contenders["cold"](0)
    rates = interleave(contenders, range(rounds))
    shares = {
        key: paired(values, rates["probe"]) for key, values in rates.items() if key != "probe"
    }
    log(f"{name} {split}: " + ", ".join(f"{k} {v['median']:.2f}" for k, v in shares.items()))
    return {"probe_bytes_per_s": spread(rates["probe"]), "share_of_bandwidth": shares}


def first_batch_s(name: str, data: Path, store: Path | str, _round: int) -> float:
    command = [sys.executable, "-c", FIRST_BATCH, PIPELINES[name], data, store]
    return float(subprocess.check_output(command))


def first_batches(name: str, split: str, data: Path, scratch: Path, rounds: int) -> dict[str, Any]:
    pipeline = ppa.load(PIPELINES[name], data)
    store = ppa.build(pipeline, scratch / "store", split=split, overwrite=True, quiet=True).path
    contenders = {
        key: functools.partial(first_batch_s, name, data, place)
        for key, place in {"none": "", split: store}.items()
    }
    interleave(contenders, range(1))  # which fills the cache of kernels
    return {key: spread(times) for key, times in interleave(contenders, range(rounds)).items()}


def main() -> None:
    args = arguments(__doc__, "cold").parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        scratch = Path(folder).resolve()
        first = {
            name: first_batches(name, split, args.data, scratch, args.rounds)
            for name, split in STORES[::2]
        }
        photos = jpegs_in(args.data)
        many = link_many(photos, scratch / "photos", SAMPLES)
        shares = {
            f"{name} at {split}": bandwidth(name, split, many, scratch, args.rounds)
            for name, split in STORES
        }
    save(args.out, {"stores": shares, "first_batch_s": first})


if __name__ == "__main__":
    main()
