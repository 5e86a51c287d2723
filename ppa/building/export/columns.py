"""The form in which each of an export's columns is written, which all its values must fit.

Readers expect every sample to have the same members, and every Parquet file the same schema.
"""

import contextlib
import datetime
import decimal
import functools
import io
import json
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from ppa.errors import BadValueError

_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM....\0\0\0\0",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "ppm": rb"P[456]\s+(#.*\s)?\d+\s+\d+\s",
    "avif": rb"....ftypavi[fs]",
    "flac": rb"fLaC",
    "wav": rb"RIFF....WAVE",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "m4a": rb"....ftypM4A",
    "mp4": rb"....ftyp",
    "avi": rb"RIFF....AVI ",
    "webm": rb"\x1a\x45\xdf\xa3",
    "npy": rb"\x93NUMPY",
    "hdf5": rb"\x89HDF",  # WebDataset takes "h5" for an image
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), it) for name, it in _SIGNATURES.items()), re.S
)
IMAGE_ENDINGS = ("jpg", "png", "webp", "gif", "bmp", "tiff", "ppm", "avif")
_FAMILIES = (IMAGE_ENDINGS, ("flac", "wav", "ogg", "mp3", "m4a"), ("mp4", "avi", "webm"))
"""Decoders go by a file's contents, so within one of these a column has a single ending."""
_PIXEL_ENDINGS = ("ppm", "png", "tiff")
"""Lossless formats, each of which holds more of Pillow's modes than the one before."""
_MOST_LIST_AXES = 3
_SCALARS = {bool: pa.bool_(), float: pa.float64()}


class ColumnForm(NamedTuple):
    """How values are written: as a file, an image, an array, text, a class's number or data."""

    kind: Literal["file", "pixels", "array", "text", "class", "data"]
    ending: str = "json"
    arrow_type: pa.DataType | None = None
    """None if Arrow has no type for the values, which Parquet then gets as files or JSON text."""


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")


def json_text(value: Any) -> str:
    try:
        return json.dumps(value, default=_as_json)
    except TypeError as error:
        raise BadValueError(f"JSON can't hold a field, since {error}") from None


def file_bytes(value: Any, form: ColumnForm, compress: bool = False) -> bytes:
    """The contents of the file that holds a value which is bytes, an image or an array."""
    if form.kind == "file":
        return bytes(value)
    file = io.BytesIO()
    if form.kind == "array":
        np.save(file, np.asarray(value), allow_pickle=False)
    else:
        value.save(file, form.ending, compress_level=int(compress))
    return file.getvalue()


def _array_form(array: np.ndarray) -> ColumnForm:
    kind = None
    if array.dtype.kind in "biuf" and array.itemsize <= 8 and 0 < array.ndim <= _MOST_LIST_AXES:
        kind = pa.from_numpy_dtype(array.dtype.newbyteorder("="))
        for _ in range(array.ndim):
            kind = pa.list_(kind)
    return ColumnForm("array", "npy", kind)


def _data_form(value: Any) -> ColumnForm:
    if type(value) in _SCALARS:
        return ColumnForm("data", arrow_type=_SCALARS[type(value)])
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        column = pa.array([value])
        if "struct<>" not in str(column.type) and _is_same(column[0].as_py(), value):
            if isinstance(value, str):
                return ColumnForm("text", "txt", column.type)
            return ColumnForm("data", arrow_type=column.type)
    return ColumnForm("data")


def _is_same(read: Any, value: Any) -> bool:
    """Whether Arrow gave a value back, if perhaps with lists for its tuples and arrays."""
    if isinstance(value, dict):
        return read.keys() == value.keys() and all(_is_same(read[k], value[k]) for k in value)
    if isinstance(value, list | tuple | np.ndarray):
        return len(read) == len(value) and all(map(_is_same, read, value))
    return bool(read == value or (read != read and value != value))


def _common_type(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    if first is None or second is None:
        return None
    with contextlib.suppress(pa.ArrowException):
        schemas = [pa.schema([("", it)]) for it in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


@functools.lru_cache(maxsize=1024)
def _joined(first: ColumnForm, second: ColumnForm) -> ColumnForm:
    """The form that holds the values of both."""
    kinds, endings = {first.kind, second.kind}, {first.ending, second.ending}
    if first == second:
        return first
    if kinds == {"file"}:
        is_family = any(endings <= set(it) for it in _FAMILIES)
        return first if is_family else ColumnForm("file", "bin")
    if kinds == {"pixels"}:
        return ColumnForm("pixels", max(endings, key=_PIXEL_ENDINGS.index))
    if kinds <= {"pixels", "array"}:
        return ColumnForm("array", "npy")
    if kinds <= {"text", "class", "data"}:
        return ColumnForm("data", arrow_type=_common_type(first.arrow_type, second.arrow_type))
    if kinds & {"file", "pixels"}:
        raise BadValueError("it is a file or an image in only some samples")
    return ColumnForm("data")


class ColumnSurvey:
    """Counts the forms of the values that it is shown, to choose one for each column."""

    def __init__(self, classes: int, text_endings: Mapping[str, str], compress: bool) -> None:
        """`text_endings` has those of the fields whose files the next stage reads as text.

        With `compress`, images must be in a format that has compression.
        """
        self._classes, self._text_endings, self._compress = classes, text_endings, compress
        self._seen = defaultdict[str, Counter[ColumnForm]](Counter)

    def _form_of(self, name: str, value: Any) -> ColumnForm:
        if isinstance(value, bytes):
            if name in self._text_endings:
                with contextlib.suppress(UnicodeDecodeError):  # which WebDataset would raise
                    value.decode()
                    return ColumnForm("file", self._text_endings[name])
                return ColumnForm("file", "bin")
            found = _SIGNATURE.match(value[:64])
            return ColumnForm("file", (found and found.lastgroup) or "bin")
        if isinstance(value, Image.Image):
            # Pillow reads PPM over five times as fast as even an uncompressed PNG.
            if value.mode in ("RGB", "L") and not self._compress:
                return ColumnForm("pixels", "ppm")
            is_png = value.mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")
            return ColumnForm("pixels", "png" if is_png else "tiff")
        if isinstance(value, np.ndarray | np.generic | complex):
            return _array_form(np.asarray(value))
        if name == "label" and type(value) is int and 0 <= value < self._classes:
            return ColumnForm("class", arrow_type=pa.int64())
        return _data_form(value)

    def add(self, values: Mapping[str, Any]) -> bool:
        """Count a sample's values. Returns whether one has a form that was not seen before."""
        is_new = False
        for name, value in values.items():
            is_new |= name not in self._seen
            seen = self._seen[name]
            if value is not None:
                seen[form := self._form_of(name, value)] += 1
                is_new |= seen[form] == 1
        return is_new

    def forms(self, earlier: Mapping[str, ColumnForm]) -> dict[str, ColumnForm]:
        """Each column's form, which is the `earlier` one if that holds all its values."""
        chosen = {}
        for name, seen in self._seen.items():
            forms = [form for form, _ in seen.most_common()] or [_NOTHING]
            forms = [earlier[name], *forms] if earlier.get(name, _NOTHING) != _NOTHING else forms
            try:
                chosen[name] = functools.reduce(_joined, forms)
            except BadValueError as error:
                raise BadValueError(f'"{name}" has no one type, since {error}') from None
        return chosen


_NOTHING = ColumnForm("data", arrow_type=pa.null())
"""That of a column in which only None has been seen."""


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name
