"""Timings from a table, with a row for each shape of a float32 kernel."""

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


def _tensor(*shape: int) -> TensorSpec:
    return TensorSpec(shape)


def _linear(b: int, m: int, n: int, k: int) -> OperatorWork | None:
    return operator_work(
        "addmm", [_tensor(k), _tensor(b * m, n), TensorSpec((n, k), strides=(1, n))]
    )


def _bmm(b: int, m: int, n: int, k: int) -> OperatorWork | None:
    return operator_work("bmm", [_tensor(b, m, n), _tensor(b, n, k)])


def _conv(
    b: int, inputs: int, outputs: int, window: int, side: int, stride: int, padding: int
) -> OperatorWork | None:
    x, weight = _tensor(b, inputs, side, side), _tensor(outputs, inputs, window, window)
    return operator_work("convolution", [x, weight, None, [stride], [padding], [1], False, [0], 1])


def _add(b: int, h: int) -> OperatorWork | None:
    return operator_work("add", [_tensor(b, h)] * 2)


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


def _parse_row(operator: str, cell: Callable[[str], Any]) -> KernelTiming:
    if operator not in TABLE_OPERATORS:
        raise ValueError(unknown_name_text("operator", operator, TABLE_OPERATORS))
    describe, columns = TABLE_OPERATORS[operator]
    numbers = []
    for column in (_TIME_COLUMN, *columns.split()):
        try:
            zero = column == "Padding" and cell(column) in (0, "0")
            numbers.append(0.0 if zero else parse_number(cell(column)))
        except ValueError as error:
            raise ValueError(f"{column} {error}.") from None
    ms, *sizes = numbers
    if not all(it.is_integer() for it in sizes) or not (work := describe(*map(int, sizes))):
        raise ValueError(f"these are not the sizes of any {operator}.")
    return KernelTiming(work, 1000 * ms)


def read_timing_table(path: Path) -> dict[str | None, list[KernelTiming]]:
    """By device, which is None without such a column."""
    with DuckDbParser() as parser:
        return _parse_sheet(open_table_file(str(path), parser, _TIME_COLUMN), path)


def _parse_sheet(sheet: TableFile, path: Path) -> dict[str | None, list[KernelTiming]]:
    columns: dict[str, list[Any]] = {}
    labels = {
        name: [" ".join(str(it or "").split()) for it in sheet.values(name)]
        for name in ("operator", "device")
        if name in map(fold_name, sheet.names)
    }
    if not len(sheet):
        raise InputError(f"{path} has no rows. Give a table of kernel timings.")
    operators = labels.get("operator") or [_operator_in_name(path)] * len(sheet)
    devices = labels.get("device") or [""] * len(sheet)
    has_devices = any(devices)
    found: dict[str | None, list[KernelTiming]] = {}
    for row, operator in enumerate(operators):

        def cell(name: str, row: int = row) -> Any:
            if name not in columns:
                columns[name] = sheet.typed_values(name)
            return columns[name][row]

        try:
            if has_devices and not devices[row]:
                raise ValueError("its device is blank.")
            timing = _parse_row(operator.lower(), cell)
        except ValueError as error:
            raise InputError(f"{path}: row {row + 1}: {error} Correct the table.") from None
        found.setdefault(devices[row] or None, []).append(timing)
    return {
        device: [it._replace(place=n / len(timings)) for n, it in enumerate(timings)]
        for device, timings in found.items()
    }
