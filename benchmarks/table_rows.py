"""The CPU time that a row of a table costs, in a small table and in one ten times as large.

    python benchmarks/table_rows.py

Parquet has row groups of 1,000 rows. `listing` is opening the table, and `shuffled` is a loader's
first epoch, with empty caches. A `growth` of 1 means that the cost grows as the data does, and
`control` is the small table against itself.
"""

import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import arguments, interleave, log, paired, save, spread

import ppa
from ppa.sources.kinds import list_source

ROWS = {"small": 20_000, "again": 20_000, "large": 200_000}
WRITERS: dict[str, Callable[[pa.Table, Path], object]] = {
    "parquet": functools.partial(pyarrow.parquet.write_table, row_group_size=1000),
    "csv": pyarrow.csv.write_csv,
    "jsonl": lambda table, path: path.write_text("\n".join(map(json.dumps, table.to_pylist()))),
}


def pipeline_of(folder: str, ending: str, rows: int) -> ppa.Pipeline:
    path, numbers = Path(folder, f"{rows}.{ending}"), range(rows)
    table = pa.table({"text": [f"row {n}" for n in numbers], "label": [n % 10 for n in numbers]})
    WRITERS[ending](table, path)
    return ppa.Pipeline(source=ppa.Table(path=path, field="text", labels="label"), stages=[])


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
    options, results = arguments(__doc__, "table_rows", data=None).parse_args(), {}
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for ending in WRITERS:
            pipelines = {size: pipeline_of(folder, ending, rows) for size, rows in ROWS.items()}
            shuffled_us(pipelines["small"], 0)  # imports
            for name, cost in {"listing": listing_us, "shuffled": shuffled_us}.items():
                costs = interleave(
                    {size: functools.partial(cost, it) for size, it in pipelines.items()},
                    range(options.rounds),
                )
                results[f"{ending} {name}"] = found = {
                    "us_per_row_at_20000": spread(costs["small"]),
                    "us_per_row_at_200000": spread(costs["large"]),
                    "growth": paired(costs["large"], costs["small"]),
                    "control": paired(costs["again"], costs["small"]),
                }
                medians = (f"{key} {value['median']:.2f}" for key, value in found.items())
                log(f"{ending} {name}: {', '.join(medians)}")
    save(options.out, results)


if __name__ == "__main__":
    main()
