"""The ops that read NumPy's `.npy` and `.npz` files. Nothing is ever unpickled."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from ppa.errors import BadValueError
from ppa.pipeline.definitions import NonEmptyStr, Stage
from ppa.pipeline.fields import ANY, Bytes, FieldType
from ppa.pipeline.kinds import Draws, Fork, Map

_DAMAGE = (ValueError, TypeError, EOFError, OSError, SyntaxError, tokenize.TokenError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError)


def _read_array(file: IO[bytes], size: int) -> NDArray[Any]:
    """The array in a `.npy` file of `size` bytes, in C order and this machine's byte order."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise BadValueError("it holds pickled objects, which ppa never loads; save numbers instead")
    # Checked first, since a damaged header may ask for any amount of memory.
    if (wanted := math.prod(shape) * dtype.itemsize) != (found := size - file.tell()):
        raise BadValueError(f"it has {found:,} bytes of data, where its header says {wanted:,}")
    array = np.frombuffer(file.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
    return np.array(array, dtype.newbyteorder("="), order="C")


class DecodeNumpy(Map):
    """Reads the array in a `.npy` file, or one of those in a `.npz` file."""

    key = "decode_numpy"
    work = "decode"
    accepts = (Bytes,)
    endings = (".npy", ".npz")
    holds_gil = True

    array: NonEmptyStr | None = Field(None, description="an array's name")
    """Which array of a `.npz` file, if it has several."""

    def output(self, value: FieldType) -> FieldType:
        return ANY

    def apply(self, data: bytes | memoryview, draws: Draws) -> NDArray[Any]:
        try:
            if data[:2] == b"PK":
                with zipfile.ZipFile(io.BytesIO(data)) as archive:
                    member = self._member(archive)
                    with archive.open(member) as file:
                        return _read_array(file, member.file_size)
            if self.array:
                raise BadValueError(f'it is no .npz file, so it has no array "{self.array}"')
            return _read_array(io.BytesIO(data), len(data))
        except BadValueError:
            raise
        except (*_DAMAGE, *_ZIP_DAMAGE) as error:
            raise BadValueError(f"it is damaged, or no NumPy file ({error})") from None

    def _member(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
        members = {it.filename.removesuffix(".npy"): it for it in archive.infolist()}
        if self.array in members or (self.array is None and len(members) == 1):
            return members[self.array or min(members)]
        names = ", ".join(members) or "none"
        if self.array:
            raise BadValueError(f'it has no array "{self.array}", only {names}')
        raise BadValueError(f"its arrays are {names}; name one with the option array")


def _by_field(arrays: object) -> object:
    is_list = isinstance(arrays, list | tuple) and all(isinstance(it, str) for it in arrays)
    return {name: name for name in arrays} if is_list else arrays  # type: ignore[attr-defined]


class UnpackNpz(Fork):
    """Reads several arrays of a `.npz` file, each into a field of its own."""

    key = "unpack_npz"
    work = "decode"
    endings = (".npz",)
    holds_gil = True

    arrays: Annotated[dict[NonEmptyStr, NonEmptyStr], BeforeValidator(_by_field)] = Field(
        min_length=1, description="a list of arrays' names, or a mapping from fields to those"
    )
    stages: tuple[()] = Field((), description="left out")

    def __hash__(self) -> int:
        return hash((self.name, *self.arrays.items()))

    def copies(self) -> Mapping[str, Sequence[Stage]]:
        return {
            field: [DecodeNumpy(array=array, field=field, name=f"{self.name}.{field}")]
            for field, array in self.arrays.items()
        }
