"""Printing a SQL query's result as a terminal table, CSV, JSON or Parquet."""

import csv
import decimal
import io
import itertools
import json
import math
import sys
from collections.abc import Iterable
from typing import Any, TextIO

import pyarrow as pa
from rich.console import Console

from ppa.reporting.console import make_console, make_table, print_line
from ppa.tabular import RowList
from ppa.units import format_count

FORMATS = ("table", "csv", "json", "parquet")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _to_jsonable(value: Any) -> Any:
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
    """Number the columns that share a name, which SQL allows and JSON and Parquet don't."""
    names: list[str] = []
    for name in result.column_names:
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        free = (it for it in numbered if it not in names and it not in result.column_names)
        names.append(next(free) if name in names else name)
    return result.rename_columns(names)


def print_result(result: pa.Table, format: str) -> None:
    """Write a query's result to standard output, in one of `FORMATS`."""
    match format:
        case "table":
            _print_table(make_console(), _dedupe_columns(result))
        case "csv":
            write_csv(sys.stdout, result)
        case "json":
            print(json.dumps(_to_jsonable(_dedupe_columns(result).to_pylist()), indent=2))
        case "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(_dedupe_columns(result), sys.stdout.buffer)


def write_csv(file: TextIO, result: pa.Table) -> None:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value  # or a spreadsheet would run it

    def line(values: Iterable[Any]) -> str:
        """`csv` quotes a carriage return only if its own line ending has one."""
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(map(cell, values))
        return text.getvalue().removesuffix("\r\n") + "\n"

    file.write(line(result.column_names))
    file.writelines(line(row.values()) for row in _dedupe_columns(result).to_pylist())


def print_rows(out: Console, rows: RowList) -> None:
    _print_table(out, rows.to_arrow())


def _print_table(out: Console, result: pa.Table) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
        if hasattr(value, "microsecond"):
            return str(value.replace(microsecond=0))
        return "" if value is None else str(value)

    numeric = [
        f.name for f in result.schema if pa.types.is_integer(f.type) or pa.types.is_floating(f.type)
    ]
    rows = (list(map(cell, row.values())) for row in result.to_pylist())
    table = make_table(result.column_names, rows, right=numeric)
    # Too wide a table is left to the terminal or a pager: folding it would split every number.
    out.width = max(out.width, out.measure(table, options=out.options.update_width(10**6)).maximum)
    out.print(table)
    print_line(out, format_count(len(result), "row"), "dim")
