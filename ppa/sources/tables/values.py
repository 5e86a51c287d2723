"""Converting an Arrow cell to the Python or NumPy value that was saved, with its dtype."""

import functools
import json
from typing import Any

import numpy as np
import pyarrow as pa

from ppa.sources.file_hashes import naming_read_errors
from ppa.sources.tables.json_rows import AS_JSON
from ppa.storage.locations import is_url, storage_path

_PYTHONS_OWN = (pa.int64(), pa.float64())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _as_array(items: pa.Array) -> np.ndarray | None:
    """Numbers, or lists of them that are equally long, as one array."""
    shape = [len(items)]
    while _is_list(items.type):
        is_fixed = hasattr(items.type, "list_size")
        lengths = {items.type.list_size} if is_fixed else set(items.value_lengths().to_pylist())
        if items.null_count or len(lengths) > 1:
            return None
        shape += lengths
        items = items.flatten()
    if not _is_number(items.type) or (items.null_count and pa.types.is_integer(items.type)):
        return None  # NumPy would make floats of them
    return np.asarray(items.to_numpy(zero_copy_only=False, writable=True).reshape(shape))


@functools.lru_cache(256)
def _fits_python(kind: pa.DataType) -> bool:
    """Whether Python's own numbers, lists and dicts hold its values with nothing lost."""
    if _is_number(kind):
        return kind in _PYTHONS_OWN
    if isinstance(kind, pa.DictionaryType):
        return _fits_python(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return not _is_list(kind.storage_type)
    inner = (kind.field(n).type for n in range(kind.num_fields))
    return getattr(kind, "unit", None) != "ns" and all(map(_fits_python, inner))


def saved_value(cell: pa.Scalar) -> Any:
    """A cell in Python's own types, or in NumPy's where only they keep its dtype.

    A flat or empty list of numbers is always an array.
    """
    if _is_list(cell.type) and cell.is_valid:
        is_flat = not (_is_list(cell.type.value_type) and len(cell.values.flatten()))
        if is_flat and (array := _as_array(cell.values)) is not None:
            return array
    return _convert_cell(cell)


def _convert_cell(cell: pa.Scalar) -> Any:
    kind = cell.type
    if not cell.is_valid or _fits_python(kind):
        return cell.as_py()
    if _is_number(kind):
        return kind.to_pandas_dtype()(cell.as_py())
    if _is_list(kind):
        array = _as_array(cell.values)
        return list(map(_convert_cell, cell.values)) if array is None else array
    if isinstance(cell, pa.MapScalar):
        return [(_convert_cell(pair[0]), _convert_cell(pair[1])) for pair in cell.values]
    if isinstance(cell, pa.StructScalar):
        return {field.name: _convert_cell(cell[n]) for n, field in enumerate(kind)}
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy().copy()
    if isinstance(cell, pa.DictionaryScalar):
        return saved_value(cell.value)
    if isinstance(cell, pa.TimestampScalar | pa.DurationScalar) and kind.unit == "ns":
        # `as_py` would give one of pandas's classes if that is installed, and else fail.
        is_moment = isinstance(cell, pa.TimestampScalar)
        if cell.value % 1000:
            return (np.datetime64 if is_moment else np.timedelta64)(cell.value, "ns")
        return cell.cast(pa.timestamp("us", kind.tz) if is_moment else pa.duration("us")).as_py()
    if isinstance(cell, pa.ExtensionScalar):
        return saved_value(cell.value)  # Hugging Face's Array2D and its like
    return cell.as_py()


def cell_value(column: pa.ChunkedArray, field: pa.Field, row: int) -> Any:
    """A row's value in a column that may be kept as JSON text."""
    value = saved_value(column[row])
    return json.loads(value) if value is not None and field.metadata == AS_JSON else value


def is_media(value: object) -> bool:
    """Whether it is one of Hugging Face's images or sounds: its bytes, or else a file's path."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def named_file(value: Any, folder: str) -> str | None:
    """The file that holds a media cell's bytes, if the cell does not."""
    if not (is_media(value) and value["bytes"] is None and value["path"]):
        return None
    path = str(value["path"])
    return path if path.startswith("/") and not is_url(folder) else f"{folder}/{path}"


def field_value(value: Any, folder: str) -> Any:
    """What a sample gets for a cell: the bytes of media, and any other value as it is."""
    if not (path := named_file(value, folder)):
        return value["bytes"] if is_media(value) else value
    with naming_read_errors(path):
        return storage_path(path).read_bytes()


def is_media_type(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
