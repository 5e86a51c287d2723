"""How building and loading grow with the number of samples, and whether memory stays flat.

Each figure comes from a process of its own, so that peaks of memory don't hide each other.
"""

import contextlib
import functools
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xxhash
from common import PIPELINES, arguments, interleave, jpegs_in, link_many, log, paired, save, spread
from PIL import Image

import ppa
from ppa import machine
from ppa.engine.compile import compile_plan
from ppa.engine.sample_index import SampleIndex
from ppa.engine.workers.process_pool import ProcessPool, run_in_subprocess
from ppa.profiling.page_cache import evict
from ppa.store.store import allocate_bytes

DISTINCT, EPOCHS = 1000, 50
SMALL = ["decode_image", "random_flip"]


def small_jpegs(folder: Path) -> list[Path]:
    folder.mkdir()
    for number in range(DISTINCT):
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return sorted(folder.iterdir())


def on(folder: Path, stages: list[Any]) -> ppa.Pipeline:
    return ppa.Pipeline(source={"path": folder, "labels": "folders"}, stages=stages)


def peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def timed_build(pipeline: ppa.Pipeline, store: Path, split: str) -> dict[str, float]:
    shutil.rmtree(store, ignore_errors=True)
    seconds = ppa.build(pipeline, store, split=split, quiet=True).outcome.build_s
    return {"build_s": seconds, "build_peak_bytes": peak_bytes()}


def first_batch(pipeline: ppa.Pipeline, store: Path) -> dict[str, float]:
    """From a cold store, with torch already imported."""
    loader = ppa.Loader
    evict(store.iterdir())
    started = time.perf_counter()
    next(iter(loader(pipeline, store)))
    return {"first_batch_s": time.perf_counter() - started, "load_peak_bytes": peak_bytes()}


def growth(scratch: Path, counts: tuple[int, int], rounds: int) -> dict[str, Any]:
    files = small_jpegs(scratch / "small")
    sources = {n: on(link_many(files, scratch / f"small-{n}", n), SMALL) for n in counts}

    def both(count: int, _round: int) -> Any:
        arguments = sources[count], scratch / f"store-{count}"
        built = run_in_subprocess(
            functools.partial(timed_build, *arguments, "decode_image"), "spawn"
        )
        return built | run_in_subprocess(functools.partial(first_batch, *arguments), "spawn")

    sizes = {"few": counts[0], "few_again": counts[0], "many": counts[1]}
    rows = interleave({k: functools.partial(both, n) for k, n in sizes.items()}, range(rounds))

    def column(size: str, figure: str) -> list[float]:
        return [row[figure] for row in rows[size]]

    def per_sample(figure: str, size: str = "many") -> dict[str, Any]:
        pairs = zip(column(size, figure), column("few", figure), strict=True)
        values = [(more - less) / (counts[1] - counts[0]) for more, less in pairs]
        return {"median": statistics.median(values), "rounds": values}

    return {
        "samples": list(counts),
        "build_s": {size: spread(column(size, "build_s")) for size in sizes},
        "build_time_ratio": paired(column("many", "build_s"), column("few", "build_s")),
        "build_time_control": paired(column("few_again", "build_s"), column("few", "build_s")),
        "build_bytes_per_sample": per_sample("build_peak_bytes"),
        "build_bytes_control": per_sample("build_peak_bytes", "few_again"),
        "load_bytes_per_sample": per_sample("load_peak_bytes"),
        "first_batch_s": spread(column("many", "first_batch_s")),
    }


def over_epochs(pipeline: ppa.Pipeline, store: Path, executor: str) -> dict[str, float]:
    """The memory of the loader and its workers, with shared pages counted once."""
    sizes, me = [], psutil.Process()
    with ppa.Loader(pipeline, store, executor=executor) as loader:
        for _ in range(EPOCHS):
            assert sum(len(batch["image"]) for batch in loader) == len(ppa.Store(store))
            sizes.append(sum(it.memory_full_info().pss for it in [me, *me.children()]))
    early, late = statistics.median(sizes[2:7]), statistics.median(sizes[-5:])
    return {"early_bytes": early, "late_bytes": late, "ratio": late / early}


def _stages_alone(
    pipeline: ppa.Pipeline, sample_index: SampleIndex, stop: int
) -> Callable[[Any], Any]:
    plan, feed = compile_plan(pipeline, 0, stop), sample_index.parts[0].reader

    def run(rows: np.ndarray) -> int:
        columns, drawn = (
            feed.request(rows).read(slice(None), allocate_bytes),
            plan.draw(0, 0, sample_index.catalog.ids[rows]),
        )
        samples = (sample_index.sample(columns, n, row, False) for n, row in enumerate(rows))
        return sum(len(list(plan.run(it, drawn, n, Counter()))) for n, it in enumerate(samples))

    return lambda rows: functools.partial(run, rows)


def efficiency(pipeline: ppa.Pipeline, store: Path, rounds: int) -> dict[str, Any]:
    """A whole build, against reading and running the stages on all cores and keeping nothing."""
    sample_index, cores = SampleIndex.from_source(pipeline), machine.usable_cpus()

    def build(_round: int) -> float:
        return len(sample_index) / timed_build(pipeline, store, "resize")["build_s"]

    def alone(_round: int) -> float:
        started, chunks = (
            time.perf_counter(),
            np.array_split(np.arange(len(sample_index)), len(sample_index) // 16),
        )
        make = functools.partial(_stages_alone, pipeline, sample_index, 2)
        with contextlib.closing(ProcessPool(cores, make)) as workers:
            return sum(workers.map(chunks, 4 * cores)) / (time.perf_counter() - started)

    build(0)
    rates = interleave({"build": build, "alone": alone, "alone_again": alone}, range(rounds))
    return {
        "samples_per_s": {name: spread(values) for name, values in rates.items()},
        "build_to_stages_alone": paired(rates["build"], rates["alone"]),
        "control": paired(rates["alone_again"], rates["alone"]),
    }


def round_trip(pipeline: ppa.Pipeline, folder: Path) -> dict[str, Any]:
    """In one shard, so that offsets pass 32 bits."""
    store = ppa.build(pipeline, folder, split="normalize", shard_size="100GB", quiet=True)
    digests = [
        [
            xxhash.xxh3_64_hexdigest(batch["image"].numpy().data)
            for batch in ppa.Loader(pipeline, it)
        ]
        for it in (None, store)
    ]
    largest = max(shard.bytes for shard in store.manifest.shards)
    return {
        "largest_shard_bytes": largest,
        "same_bits": digests[0] == digests[1],
        "verified": ppa.verify(store).ok,
    }


def main() -> None:
    parser = arguments(__doc__, "scale")
    parser.add_argument("--samples", type=int, nargs=2, default=(100_000, 1_000_000))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as place:
        scratch = Path(place).absolute()
        photos = jpegs_in(shutil.copytree(args.data, scratch / "photos"))
        some, many = (
            ppa.load(PIPELINES["images"], link_many(photos, scratch / str(n), n))
            for n in (2000, 4400)
        )
        results = {"efficiency": efficiency(some, scratch / "resized", args.rounds)}
        for executor in ("threads", "processes"):
            measure = functools.partial(over_epochs, some, scratch / "resized", executor)
            results[f"epochs_with_{executor}"] = run_in_subprocess(measure, "spawn")
        results["round_trip"] = round_trip(many, scratch / "large")
        shutil.rmtree(scratch / "large")
        log(str(results))
        results["growth"] = growth(scratch, tuple(args.samples), args.rounds)
    save(args.out, results)


if __name__ == "__main__":
    main()
