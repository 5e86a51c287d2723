"""Printing the result of `ppa scale`."""

import itertools
import math

from rich.console import Console

from ppa.jobs.scaling.measurements import TIME_COLUMNS
from ppa.jobs.scaling.scale import Scaling
from ppa.reporting.console import make_table, print_line
from ppa.reporting.next_steps import format_recommend_command
from ppa.tabular import Row
from ppa.units import format_count, format_number, format_size

_TIMES = ("step", "interval", "fwd+bwd", "update", "exposed", "hidden")
_OUTCOME = ("memory", "efficiency", "limit", "samples/s", "target")
_HEADERS = ("method", "ranks", "batch", "basis", *_TIMES, *_OUTCOME)
_WORDS = ("method", "basis", "limit")


def _cells(row: Row) -> list[str]:
    setting = [row["method"], str(row["ranks"]), str(row["batch_size"]), row["basis"]]
    if row["step_ms"] is None:
        return setting + ["out of memory" if it == "limit" else "-" for it in _TIMES + _OUTCOME]
    step, low, high, *parts = (format_number(round(row[it], 2)) for it in TIME_COLUMNS)
    memory = format_size(row["peak_bytes"]) if row["peak_bytes"] else "-"
    efficiency = f"{row['efficiency']:.0%}" if row["efficiency"] else "-"
    rates = format_number(row["samples_per_s"]), str(math.ceil(row["target"]))
    return [*setting, step, f"{low}–{high}", *parts, memory, efficiency, row["bottleneck"], *rates]


def print_scaling(out: Console, it: Scaling) -> None:
    timed = [row for row in it.rows if row["basis"] == "measured" and row["step_ms"]]
    if best := max(timed, key=lambda row: row["samples_per_s"], default=None):
        rate, ranks = format_number(best["samples_per_s"]), format_count(best["ranks"], "rank")
        way = f"{ranks}, with {best['method']} and batches of {best['batch_size']} each"
        print_line(out, f"{it.model} takes up to {rate} samples a second here: on {way}.", "bold")
    else:
        print_line(out, f"{it.model} ran out of memory. Try smaller --batch-sizes.", "bold")
    for scaling, rows in itertools.groupby(it.rows, lambda row: row["scaling"]):
        what = "each rank has the batch" if scaling == "weak" else "the ranks share the batch"
        print_line(
            out, f"\n{scaling.capitalize()} scaling, in which {what}. Times are in ms:", "bold"
        )
        out.print(make_table(_HEADERS, map(_cells, rows), right=set(_HEADERS) - set(_WORDS)))
    print_line(out, f"\nRun {it.run_id}. {' '.join(it.assumptions)}")
    if best:
        print_line(out, f"Next: {format_recommend_command(best['target'], it.db)}")
