"""A query's result as a table, CSV, JSON or Parquet."""

import csv
import decimal
import io
import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, BinaryIO, TextIO

import pyarrow as pa
from rich.console import Console

from ppa.reporting.console import make_table, print_line
from ppa.units import format_count

FORMATS = ("table", "csv", "json", "parquet")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _to_jsonable(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_jsonable(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _dedupe_columns(result: pa.Table) -> pa.Table:
    """SQL allows two columns of one name; objects and Parquet don't."""
    seen: Counter[str] = Counter()
    names = []
    for name in result.column_names:
        names.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return result.rename_columns(names)


def write_json(file: TextIO, data: Any) -> None:
    rows = _dedupe_columns(data).to_pylist() if hasattr(data, "to_pylist") else data
    file.write(json.dumps(_to_jsonable(rows), indent=2) + "\n")


def write_csv(file: TextIO, result: pa.Table) -> None:
    def cell(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return (
            f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
        )

    def line(values: Iterable[Any]) -> str:
        """`csv` quotes a carriage return only if its own line ending has one."""
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(map(cell, values))
        return text.getvalue().removesuffix("\r\n") + "\n"

    file.write(line(result.column_names))
    file.writelines(line(row.values()) for row in _dedupe_columns(result).to_pylist())


def write_parquet(file: BinaryIO, result: pa.Table) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(_dedupe_columns(result), file)


def print_table(out: Console, result: pa.Table) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
        return (
            ""
            if value is None
            else str(value.replace(microsecond=0) if hasattr(value, "microsecond") else value)
        )

    result = _dedupe_columns(result)
    numeric = [
        f.name for f in result.schema if pa.types.is_integer(f.type) or pa.types.is_floating(f.type)
    ]
    built = make_table(
        result.column_names,
        (list(map(cell, row.values())) for row in result.to_pylist()),
        right=numeric,
    )
    # Too wide a table is left to the terminal or a pager: folding it would split every number.
    out.width = max(out.width, out.measure(built, options=out.options.update_width(10**6)).maximum)
    out.print(built)
    print_line(out, format_count(len(result), "row"), "dim")
