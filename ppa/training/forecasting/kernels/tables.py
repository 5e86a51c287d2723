"""Timings from a table, with a row for each shape of a float32 kernel."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ppa.errors import InputError, not_known
from ppa.sources.tables.layout import folded
from ppa.sources.tables.sheet import Sheet, open_sheet
from ppa.sources.tables.text import Parser
from ppa.training.forecasting.kernels.model import Timing
from ppa.training.forecasting.operators import work_of
from ppa.training.forecasting.work import Tensor, Work
from ppa.units import parse_number

_TIME = "latency_ms"


def _tensor(*shape: int) -> Tensor:
    return Tensor(shape)


def _linear(b: int, m: int, n: int, k: int) -> Work | None:
    return work_of("addmm", [_tensor(k), _tensor(b * m, n), Tensor((n, k), strides=(1, n))])


def _bmm(b: int, m: int, n: int, k: int) -> Work | None:
    return work_of("bmm", [_tensor(b, m, n), _tensor(b, n, k)])


def _conv(
    b: int, inputs: int, outputs: int, window: int, side: int, stride: int, padding: int
) -> Work | None:
    x, weight = _tensor(b, inputs, side, side), _tensor(outputs, inputs, window, window)
    return work_of("convolution", [x, weight, None, [stride], [padding], [1], False, [0], 1])


def _add(b: int, h: int) -> Work | None:
    return work_of("add", [_tensor(b, h)] * 2)


OPERATORS: dict[str, tuple[Callable[..., Work | None], str]] = {
    "linear": (_linear, "B M N K"),
    "bmm": (_bmm, "B M N K"),
    "conv": (_conv, "B Input_Channel Output_Channel Kernel_Size Input_Size Stride Padding"),
    "add": (_add, "B H"),
}


def _named_by(path: Path) -> str:
    if len(found := set(re.findall("[a-z]+", path.name.lower())) & OPERATORS.keys()) != 1:
        raise InputError(
            f'{path} does not say what it times. Add an "operator" column, or name the file for '
            f"one of: {', '.join(OPERATORS)}."
        )
    return str(found.pop())


def _timing(operator: str, cell: Callable[[str], Any]) -> Timing:
    if operator not in OPERATORS:
        raise ValueError(not_known("operator", operator, OPERATORS))
    describe, columns = OPERATORS[operator]
    numbers = []
    for column in (_TIME, *columns.split()):
        try:
            zero = column == "Padding" and cell(column) in (0, "0")
            numbers.append(0.0 if zero else parse_number(cell(column)))
        except ValueError as error:
            raise ValueError(f"{column} {error}.") from None
    ms, *sizes = numbers
    if not all(it.is_integer() for it in sizes) or not (work := describe(*map(int, sizes))):
        raise ValueError(f"these are not the sizes of any {operator}.")
    return Timing(work, 1000 * ms)


def read_table(path: Path) -> dict[str | None, list[Timing]]:
    """By device, which is None without such a column."""
    with Parser() as parser:
        return _timings(open_sheet(str(path), parser, _TIME), path)


def _timings(sheet: Sheet, path: Path) -> dict[str | None, list[Timing]]:
    columns: dict[str, list[Any]] = {}
    labels = {
        name: [" ".join(str(it or "").split()) for it in sheet.values(name)]
        for name in ("operator", "device")
        if name in map(folded, sheet.names)
    }
    if not len(sheet):
        raise InputError(f"{path} has no rows. Give a table of kernel timings.")
    operators = labels.get("operator") or [_named_by(path)] * len(sheet)
    devices = labels.get("device") or [""] * len(sheet)
    has_devices = any(devices)
    found: dict[str | None, list[Timing]] = {}
    for row, operator in enumerate(operators):

        def cell(name: str, row: int = row) -> Any:
            if name not in columns:
                columns[name] = sheet.typed_values(name)
            return columns[name][row]

        try:
            if has_devices and not devices[row]:
                raise ValueError("its device is blank.")
            timing = _timing(operator.lower(), cell)
        except ValueError as error:
            raise InputError(f"{path}: row {row + 1}: {error} Correct the table.") from None
        found.setdefault(devices[row] or None, []).append(timing)
    return {
        device: [it._replace(place=n / len(timings)) for n, it in enumerate(timings)]
        for device, timings in found.items()
    }
