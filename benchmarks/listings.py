"""The CPU time that a table's row or a tar file's member costs, at 20,000 and at 200,000.

`listing` is opening the source, and `shuffled` is a loader's first epoch, with empty caches.
Parquet has row groups of 1,000 rows. Tar members lie in one file, in shards of 1,000, or in one
file in which every other is a link. A `growth` of 1 means that the cost grows as the data does,
and `control` is the small source against itself.
"""

import functools
import io
import json
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import arguments, interleave, log, paired, save, spread

import ppa
from ppa.sources.dispatch import list_source

SIZES = {"small": 20_000, "again": 20_000, "large": 200_000}
WRITERS: dict[str, Callable[[pa.Table, Path], object]] = {
    "parquet": functools.partial(pyarrow.parquet.write_table, row_group_size=1000),
    "csv": pyarrow.csv.write_csv,
    "jsonl": lambda table, path: path.write_text("\n".join(map(json.dumps, table.to_pylist()))),
}
TAR_LAYOUTS = ("one tar", "tar shards", "tar links")
SHARD_MEMBERS = 1000


def table_of(folder: str, ending: str, rows: int) -> ppa.Pipeline:
    path, numbers = Path(folder, f"{rows}.{ending}"), range(rows)
    table = pa.table({"text": [f"row {n}" for n in numbers], "label": [n % 10 for n in numbers]})
    WRITERS[ending](table, path)
    return ppa.Pipeline(source=ppa.Table(path=path, field="text", labels="label"), stages=[])


def write_tar(path: Path, numbers: range, with_links: bool) -> None:
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            header, data = tarfile.TarInfo(f"{number:07d}.txt"), b"member %d" % number
            if with_links and number % 2:
                header.type, header.linkname = tarfile.LNKTYPE, f"{number - 1:07d}.txt"
                tar.addfile(header)
            else:
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))


@functools.cache
def tars_of(scratch: str, layout: str, members: int) -> ppa.Pipeline:
    (folder := Path(scratch, f"{layout} {members}")).mkdir()
    size = SHARD_MEMBERS if layout == "tar shards" else members
    for first in range(0, members, size):
        write_tar(folder / f"{first:07d}.tar", range(first, first + size), layout == "tar links")
    return ppa.Pipeline(source=ppa.WebDataset(path=folder, field="text"), stages=[])


def listing_us(pipeline: ppa.Pipeline, _round: int) -> float:
    started = time.process_time()
    rows = len(list_source(pipeline))
    return 1e6 * (time.process_time() - started) / rows


def shuffled_us(pipeline: ppa.Pipeline, seed: int) -> float:
    with ppa.Loader(pipeline, workers=1, executor="threads", seed=seed) as loader:
        started = time.process_time()
        rows = sum(len(batch["text"]) for batch in loader)
        return 1e6 * (time.process_time() - started) / rows


def main() -> None:
    options, results = arguments(__doc__, "listings", data=None).parse_args(), {}
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for kind in (*WRITERS, *TAR_LAYOUTS):
            make = table_of if kind in WRITERS else tars_of
            pipelines = {size: make(folder, kind, count) for size, count in SIZES.items()}
            shuffled_us(pipelines["small"], 0)  # imports and compiles
            for name, cost in {"listing": listing_us, "shuffled": shuffled_us}.items():
                costs = interleave(
                    {size: functools.partial(cost, it) for size, it in pipelines.items()},
                    range(options.rounds),
                )
                results[f"{kind} {name}"] = found = {
                    "us_per_sample_at_20000": spread(costs["small"]),
                    "us_per_sample_at_200000": spread(costs["large"]),
                    "growth": paired(costs["large"], costs["small"]),
                    "control": paired(costs["again"], costs["small"]),
                }
                medians = (f"{key} {value['median']:.2f}" for key, value in found.items())
                log(f"{kind} {name}: {', '.join(medians)}")
    save(options.out, results)


if __name__ == "__main__":
    main()
