"""The CPU time that a member of a tar file costs, at 20,000 members and at 200,000.

    python benchmarks/tar_members.py

`listing` is opening the source, and `shuffled` is a loader's first epoch. The members lie in one
file, in shards of 1,000, or in one file in which every other is a link. A `growth` of 1 means that
the cost grows as the data does, and `control` is the small source against itself.
"""

import functools
import io
import tarfile
import tempfile
import time
from pathlib import Path

from common import arguments, interleave, log, paired, save, spread

import ppa
from ppa.sources.kinds import list_source

MEMBERS = {"small": 20_000, "again": 20_000, "large": 200_000}
LAYOUTS = ("one file", "shards", "links")
SHARD_MEMBERS = 1000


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
def pipeline_of(scratch: str, layout: str, members: int) -> ppa.Pipeline:
    (folder := Path(scratch, f"{layout} {members}")).mkdir()
    size = SHARD_MEMBERS if layout == "shards" else members
    for first in range(0, members, size):
        write_tar(folder / f"{first:07d}.tar", range(first, first + size), layout == "links")
    return ppa.Pipeline(source=ppa.WebDataset(path=folder, field="text"), stages=[])


def listing_us(pipeline: ppa.Pipeline, _round: int) -> float:
    started = time.process_time()
    members = len(list_source(pipeline))
    return 1e6 * (time.process_time() - started) / members


def shuffled_us(pipeline: ppa.Pipeline, seed: int) -> float:
    with ppa.Loader(pipeline, workers=1, executor="threads", seed=seed) as loader:
        started = time.process_time()
        members = sum(len(batch["text"]) for batch in loader)
        return 1e6 * (time.process_time() - started) / members


def main() -> None:
    options, results = arguments(__doc__, "tar_members", data=None).parse_args(), {}
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        for layout in LAYOUTS:
            pipelines = {size: pipeline_of(scratch, layout, n) for size, n in MEMBERS.items()}
            shuffled_us(pipelines["small"], 0)  # imports and compiles
            for name, cost in {"listing": listing_us, "shuffled": shuffled_us}.items():
                costs = interleave(
                    {size: functools.partial(cost, it) for size, it in pipelines.items()},
                    range(options.rounds),
                )
                results[f"{layout} {name}"] = found = {
                    "us_per_member_at_20000": spread(costs["small"]),
                    "us_per_member_at_200000": spread(costs["large"]),
                    "growth": paired(costs["large"], costs["small"]),
                    "control": paired(costs["again"], costs["small"]),
                }
                medians = (f"{key} {value['median']:.2f}" for key, value in found.items())
                log(f"{layout} {name}: {', '.join(medians)}")
    save(options.out, results)


if __name__ == "__main__":
    main()
