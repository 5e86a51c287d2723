"""Reads kernel timings from a table that has a row for each shape of a float32 kernel."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ppa.errors import InputError, unknown_name_text
from ppa.jobs.forecast.kernels.kernel_model import KernelTiming
from ppa.jobs.forecast.operator_work import operator_work
from ppa.jobs.forecast.work import OperatorWork, TensorSpec
from ppa.sources.tables.csv_layout import fold_name
from ppa.sources.tables.table_file import TableFile, open_table_file
from ppa.sources.tables.text import DuckDbParser
from ppa.units import parse_number

_TIME_COLUMN = "latency_ms"


def _linear(b: int, m: int, n: int, k: int) -> OperatorWork | None:
    weight = TensorSpec((n, k), strides=(1, n))
    return operator_work("addmm", [TensorSpec((k,)), TensorSpec((b * m, n)), weight])


def _bmm(b: int, m: int, n: int, k: int) -> OperatorWork | None:
    return operator_work("bmm", [TensorSpec((b, m, n)), TensorSpec((b, n, k))])


def _conv(
    b: int, inputs: int, outputs: int, window: int, side: int, stride: int, padding: int
) -> OperatorWork | None:
    x = TensorSpec((b, inputs, side, side))
    weight = TensorSpec((outputs, inputs, window, window))
    return operator_work("convolution", [x, weight, None, [stride], [padding], [1], False, [0], 1])


def _add(b: int, h: int) -> OperatorWork | None:
    return operator_work("add", [TensorSpec((b, h))] * 2)


TABLE_OPERATORS: dict[str, tuple[Callable[..., OperatorWork | None], str]] = {
    "linear": (_linear, "B M N K"),
    "bmm": (_bmm, "B M N K"),
    "conv": (_conv, "B Input_Channel Output_Channel Kernel_Size Input_Size Stride Padding"),
    "add": (_add, "B H"),
}


def _operator_in_name(path: Path) -> str:
    if len(found := set(re.findall("[a-z]+", path.name.lower())) & TABLE_OPERATORS.keys()) != 1:
        raise InputError(
            f'{path} does not say what it times. Add an "operator" column, or name the file for '
            f"one of: {', '.join(TABLE_OPERATORS)}."
        )
    return str(found.pop())


def _parse_row(operator: str, values_of: Callable[[str], list[Any]], row: int) -> KernelTiming:
    if operator not in TABLE_OPERATORS:
        raise ValueError(unknown_name_text("operator", operator, TABLE_OPERATORS))
    describe, columns = TABLE_OPERATORS[operator]
    numbers = []
    for column in (_TIME_COLUMN, *columns.split()):
        try:
            cell = values_of(column)[row]
            numbers.append(0.0 if column == "Padding" and cell in (0, "0") else parse_number(cell))
        except ValueError as error:
            raise ValueError(f"{column} {error}.") from None
    ms, *sizes = numbers
    if not all(it.is_integer() for it in sizes) or not (work := describe(*map(int, sizes))):
        raise ValueError(f"these are not the sizes of any {operator}.")
    return KernelTiming(work, 1000 * ms)


def read_timing_table(path: Path) -> dict[str | None, list[KernelTiming]]:
    """A table's timings by device, which is None without such a column."""
    with DuckDbParser() as parser:
        return _parse_table(open_table_file(str(path), parser, _TIME_COLUMN), path)


def _parse_table(table: TableFile, path: Path) -> dict[str | None, list[KernelTiming]]:
    labels = {
        name: [" ".join(str(it or "").split()) for it in table.values(name)]
        for name in ("operator", "device")
        if name in map(fold_name, table.names)
    }
    if not len(table):
        raise InputError(f"{path} has no rows. Give a table of kernel timings.")
    operators = labels.get("operator") or [_operator_in_name(path)] * len(table)
    devices = labels.get("device") or [""] * len(table)
    has_devices, values_of = any(devices), functools.cache(table.typed_values)
    found: dict[str | None, list[KernelTiming]] = {}
    for row, operator in enumerate(operators):
        try:
            if has_devices and not devices[row]:
                raise ValueError("its device is blank.")
            timing = _parse_row(operator.lower(), values_of, row)
        except ValueError as error:
            raise InputError(f"{path}: row {row + 1}: {error} Correct the table.") from None
        found.setdefault(devices[row] or None, []).append(timing)
    return {
        device: [it._replace(position=n / len(timings)) for n, it in enumerate(timings)]
        for device, timings in found.items()
    }
