"""The two formats of an export's shards: WebDataset's tar files, and Parquet."""

import gzip
import io
import json
import re
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppa.building.export.columns import (
    IMAGE_ENDINGS,
    ColumnForm,
    file_bytes,
    json_text,
    unused_name,
)
from ppa.building.export.samples import ExportSample
from ppa.errors import BadValueError

_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 16 * 2**20, 10_000
_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
"""That of Hugging Face's `Image` feature."""


class ShardFormat(ABC):
    """Encodes samples whose columns have these forms, and writes them to files."""

    ending: ClassVar[str]
    compresses: ClassVar[bool]
    """Whether it has compression of its own, so that its images need none."""
    places: dict[str, str]
    """By column, the member or the column that a reader finds it in."""

    def __init__(
        self, forms: Mapping[str, ColumnForm], main: str, classes: Sequence[str], codec: str
    ) -> None:
        """`main` is the source's own field."""
        self._forms = dict(sorted(forms.items(), key=lambda column: column[0] != main))
        self._classes, self._codec = classes, codec
        self._key = unused_name("key", forms)

    @abstractmethod
    def encode(self, number: int, sample: ExportSample) -> Any:
        """The sample as `write` takes it. This runs on several threads."""

    @abstractmethod
    def write(self, file: IO[bytes], encoded: Iterator[Any], size: int) -> int:
        """Write samples until the file has about `size` bytes. Returns how many."""


class TarFormat(ShardFormat):
    """A member for each file, image, array and text, and one of JSON for all else."""

    ending, compresses = "tar", False

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.places = {}
        for name, form in self._forms.items():
            is_class = name == "label" and form.arrow_type == pa.int64()
            ending = "cls" if is_class else form.ending
            if form.kind == "array" and self._codec != "none":
                ending += ".gz"
            taken = self.places.values()
            if ending != "json" and (ending in taken or self._needs_name(name)):
                # Readers lower the case, and take a name that starts with _ for their own.
                stem = re.sub(r"[^a-z0-9.-]", "_", name.lower()).lstrip("_.") or "field"
                ending = f"{unused_name(stem, [it[: -len(ending) - 1] for it in taken])}.{ending}"
            self.places[name] = ending
        self.places[self._key] = "json"

    def _needs_name(self, name: str) -> bool:
        """Whether it is a further image, file or array, whose ending alone would say too little."""
        is_first = name == next(iter(self._forms))
        return not is_first and self._forms[name].kind in ("file", "pixels", "array")

    def encode(self, number: int, sample: ExportSample) -> list[tuple[str, bytes]]:
        members, rest = {}, {self._key: sample.key}
        for name, form in self._forms.items():
            if name not in sample.values:
                continue
            value, place = sample.values[name], self.places[name]
            if place == "json":
                rest[name] = value
            elif value is not None and form.kind in ("text", "class", "data"):
                members[place] = str(value).encode()
            elif value is not None:
                data = file_bytes(value, form, self._codec != "none")
                members[place] = gzip.compress(data, 1, mtime=0) if place.endswith(".gz") else data
        members["json"] = json_text(rest).encode()
        return [(f"{number:09d}.{place}", data) for place, data in members.items()]

    def write(self, file: IO[bytes], encoded: Iterator[Any], size: int) -> int:
        count = 0
        with tarfile.open(fileobj=file, mode="w") as tar:
            for members in encoded:
                for name, data in members:
                    (info := tarfile.TarInfo(name)).size = len(data)
                    tar.addfile(info, io.BytesIO(data))
                count += 1
                if file.tell() >= size:
                    break
        return count


def _nested_lists(array: np.ndarray) -> pa.Array:
    """An Arrow array of one row, which holds the array as lists inside lists."""
    column = pa.array(array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1))
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(np.prod(array.shape[:axis], dtype=int) + 1) * array.shape[axis]
        column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column


def _is_image(form: ColumnForm) -> bool:
    return form.ending in IMAGE_ENDINGS


class ParquetFormat(ShardFormat):
    """A column for each field, with the metadata by which Hugging Face knows images and classes."""

    ending, compresses = "parquet", True

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.places = {name: name for name in (*self._forms, self._key)}
        types, features = {}, dict[str, Any]()
        for name, form in self._forms.items():
            otherwise = pa.string() if form.kind == "data" else pa.binary()
            types[name] = otherwise if form.arrow_type is None else form.arrow_type
            if _is_image(form):
                types[name], features[name] = _IMAGE_TYPE, {"_type": "Image"}
            elif form.kind == "class" and len(set(self._classes)) == len(self._classes):
                features[name] = {"_type": "ClassLabel", "names": list(self._classes)}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        self._schema = pa.schema(types | {self._key: pa.string()}, metadata)

    def _cell(self, name: str, value: Any) -> Any:
        form = self._forms[name]
        if value is None or form.arrow_type is not None:
            return value
        if form.kind == "data":
            return json_text(value)
        data = file_bytes(value, form)
        return {"bytes": data} if _is_image(form) else data

    def encode(self, number: int, sample: ExportSample) -> tuple[list[Any], int]:
        cells = [*(self._cell(it, sample.values.get(it)) for it in self._forms), sample.key]
        return cells, sum(map(_size_of, cells))

    def _column(self, field: pa.Field, cells: Sequence[Any]) -> pa.Array:
        if pa.types.is_list(field.type) and self._forms[field.name].kind == "array":
            nothing = pa.nulls(1, field.type)
            return pa.concat_arrays([nothing if it is None else _nested_lists(it) for it in cells])
        try:
            return pa.array(cells, field.type)
        except pa.ArrowException as error:
            raise BadValueError(f'no one type holds all of "{field.name}" ({error})') from None

    def write(self, file: IO[bytes], encoded: Iterator[Any], size: int) -> int:
        count = 0
        with pq.ParquetWriter(file, self._schema, compression=self._codec) as writer:
            while not count or file.tell() < size:
                room = min(max(size - file.tell(), size // 16, 1), _ROW_GROUP_BYTES)
                if not (rows := list(_row_group(encoded, room))):
                    break
                columns = list(map(self._column, self._schema, zip(*rows, strict=True)))
                writer.write_batch(pa.record_batch(columns, schema=self._schema))
                count += len(rows)
        return count


def _size_of(cell: Any) -> int:
    if isinstance(cell, dict | list | tuple):
        return sum(map(_size_of, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, bytes | str) else getattr(cell, "nbytes", 8)


def _row_group(encoded: Iterator[tuple[list[Any], int]], room: int) -> Iterator[list[Any]]:
    for count, (cells, size) in enumerate(encoded, start=1):
        yield cells
        if (room := room - size) <= 0 or count == _ROW_GROUP_ROWS:
            return


FORMATS: dict[str, type[ShardFormat]] = {"webdataset": TarFormat, "parquet": ParquetFormat}
