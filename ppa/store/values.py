"""Serializing a field's value as flat bytes, a dtype and a shape. Nothing is ever pickled."""

import ast
import contextlib
import datetime
import decimal
import functools
import io
import json
import sys
import uuid
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ppa.errors import BadValueError
from ppa.store import monai_values

ByteArray = NDArray[np.uint8]
FlatValue = tuple[ByteArray, str, tuple[int, ...]]

_ENCODED = ("bytes", "str", "json", "png", "tree")
"""The dtypes whose shape is their length in bytes."""
_TENSORS = ("Tensor", "Image", "Mask", "Video")
"""torch's own class, and those of torchvision's that add nothing to it but a name."""
_LENGTH_BYTES = 8


def _parse_datetime(text: str, zone: str | None, fold: int) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(text)
    return moment.replace(tzinfo=zoneinfo.ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)


_Parts = Callable[[Any], Any]
_COMPOUNDS: dict[str, tuple[type, _Parts, Callable[..., Any]]] = {
    "list": (list, iter, lambda *items: list(items)),
    "tuple": (tuple, iter, lambda *items: items),
    "dict": (dict, dict.items, lambda *pairs: dict(pairs)),
    "OrderedDict": (OrderedDict, OrderedDict.items, lambda *pairs: OrderedDict(pairs)),
    "bytearray": (bytearray, lambda it: [bytes(it)], bytearray),
    "complex": (complex, lambda it: [it.real, it.imag], complex),
    "Decimal": (decimal.Decimal, lambda it: [str(it)], decimal.Decimal),
    "UUID": (uuid.UUID, lambda it: [str(it)], uuid.UUID),
    "date": (datetime.date, lambda it: [it.isoformat()], datetime.date.fromisoformat),
    "time": (
        datetime.time,
        lambda it: [it.isoformat(), it.fold],
        lambda text, fold: datetime.time.fromisoformat(text).replace(fold=fold),
    ),
    "datetime": (
        datetime.datetime,
        lambda it: [it.isoformat(), getattr(it.tzinfo, "key", None), it.fold],
        _parse_datetime,
    ),
    "timedelta": (
        datetime.timedelta,
        lambda it: [it.days, it.seconds, it.microseconds],
        datetime.timedelta,
    ),
}
"""By its name in a store: a type, how a value is taken apart, and how it is put together."""


def _serialize_bytes(data: bytes | memoryview, dtype: str) -> FlatValue:
    flat = np.frombuffer(data, np.uint8)
    return flat, dtype, flat.shape


@functools.cache
def _dtype_text(dtype: np.dtype[Any]) -> str:
    return str(np.lib.format.dtype_to_descr(dtype))


def _array(value: Any, kind: str = "") -> FlatValue:
    array = np.asarray(value, order="C")
    return array.reshape(-1).view(np.uint8), kind + _dtype_text(array.dtype), array.shape


def _serialize_image(image: Image.Image) -> FlatValue:
    rotated = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    if image.mode in ("P", "1") or (rotated and image.mode in ("RGB", "RGBA", "L")):
        file = io.BytesIO()  # which keeps the palette and the tags
        image.save(file, "PNG", compress_level=0, exif=image.getexif())
        return _serialize_bytes(file.getvalue(), "png")
    return _array(image, f"pil {image.mode}:")


def _torch_name(value: Any) -> str:
    """The name of its class, if that is torch's or torchvision's own."""
    kind = type(value)
    return kind.__name__ if kind.__module__.partition(".")[0] in ("torch", "torchvision") else ""


def _split_compound(value: Any) -> tuple[str, Any] | None:
    """The name of a compound value's type, and its parts."""
    for name, (kind, parts, _) in _COMPOUNDS.items():
        if type(value) is kind:
            return name, parts(value)
    if (name := _torch_name(value)) == "Size":
        return name, value
    if name in ("BoundingBoxes", "KeyPoints"):
        metadata = {key: getattr(it, "name", it) for key, it in vars(value).items()}
        return name, [value.as_subclass(sys.modules["torch"].Tensor), metadata]
    return monai_values.take_apart(value)


def _join_compound(name: str, parts: list[Any]) -> Any:
    if name in _COMPOUNDS:
        return _COMPOUNDS[name][2](*parts)
    if name in monai_values.NAMES:
        return monai_values.put_together(name, parts)
    import torch
    from torchvision import tv_tensors

    if name == "Size":
        return torch.Size(parts)
    kind = tv_tensors.BoundingBoxes if name == "BoundingBoxes" else tv_tensors.KeyPoints
    return kind(parts[0], **parts[1])


def _outline(part: Any, leaves: list[ByteArray]) -> Any:
    """A value's structure as plain data. The bytes of its arrays and such are added to `leaves`."""
    if part is None or type(part) in (bool, int, float, str):
        return part
    if compound := _split_compound(part):
        return {compound[0]: [_outline(inner, leaves) for inner in compound[1]]}
    flat, dtype, shape = serialize_value(part)
    leaves.append(flat)
    return [dtype, shape, len(flat)]


def _tree(value: Any) -> FlatValue:
    """A compound value: the length of a JSON outline, that outline, and its leaves' bytes."""
    leaves: list[ByteArray] = []
    head = json.dumps(_outline(value, leaves)).encode()
    length = len(head).to_bytes(_LENGTH_BYTES, "little")
    return _serialize_bytes(b"".join([length, head, *(leaf.data for leaf in leaves)]), "tree")


def _from_outline(outline: Any, leaves: io.BytesIO) -> Any:
    if isinstance(outline, dict):
        ((name, parts),) = outline.items()
        return _join_compound(name, [_from_outline(part, leaves) for part in parts])
    if not isinstance(outline, list):
        return outline
    dtype, shape, length = outline
    leaf = deserialize_value(np.frombuffer(leaves.read(length), np.uint8).copy(), dtype, shape)
    return bytes(leaf) if dtype == "bytes" else leaf


def _from_tree(flat: ByteArray) -> Any:
    file = io.BytesIO(flat.data)
    outline = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
    return _from_outline(outline, file)


def serialize_value(value: Any) -> FlatValue:
    """Flatten a value for a store. Raises `BadValueError` if it would not come back the same."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        may_be_tokens = value.dtype == np.int32 and value.ndim == 1 and value.size
        if may_be_tokens and value.min() >= 0 and value.max() < 2**16:
            return _array(value.astype(np.uint16), "int32:")
        return _array(value)
    if isinstance(value, bytes | memoryview):
        return _serialize_bytes(value, "bytes")
    if type(value) in (str, np.str_):
        return _serialize_bytes(value.encode(errors="surrogatepass"), "str")
    if isinstance(value, np.generic):
        return _array(value, "scalar:")
    if isinstance(value, Image.Image):
        return _serialize_image(value)
    torch, name = sys.modules.get("torch"), _torch_name(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if torch and isinstance(value, torch.Tensor) and name in _TENSORS:
            plain = value.detach().cpu().as_subclass(torch.Tensor)
            if plain.dtype == torch.bfloat16:  # which NumPy lacks
                return _array(plain.view(torch.int16).numpy(), f"torch {name} bfloat16:")
            return _array(plain.numpy(), f"torch {name}:")
        if repr(json.loads(text := json.dumps(value))) == repr(value):
            return _serialize_bytes(text.encode(), "json")
    if _split_compound(value):
        return _tree(value)
    raise BadValueError(f"it gives a {type(value).__name__}, which can't be stored as it is")


@functools.cache
def _parse_dtype(dtype: str) -> tuple[list[str], np.dtype[Any]]:
    """The words that say what holds the numbers, and their NumPy type."""
    if dtype.startswith("["):
        return [], np.lib.format.descr_to_dtype(ast.literal_eval(dtype))
    kind, _, numbers = dtype.partition(":") if ":" in dtype else ("", "", dtype)
    return kind.split(), _parse_dtype(numbers)[1] if kind else np.dtype(numbers)


def number_types(dtype: str) -> tuple[np.dtype[Any], np.dtype[Any]] | None:
    """The types that an array's numbers are stored as and come back as. None for other values."""
    words, stored = (["encoded"], np.dtype("u1")) if dtype in _ENCODED else _parse_dtype(dtype)
    if words == ["int32"]:
        return stored, np.dtype(np.int32)
    is_array = words in ([], ["scalar"], ["torch", "Tensor"]) and stored.kind in "biufc"
    return (stored, stored.newbyteorder("=")) if is_array else None


def item_size(dtype: str) -> int:
    return 1 if dtype in _ENCODED else _parse_dtype(dtype)[1].itemsize


def deserialize_value(flat: ByteArray, dtype: str, shape: Sequence[int]) -> Any:
    """Undo `serialize_value`. Bytes and arrays are views of `flat`, and all else is a copy."""
    if dtype == "bytes":
        return flat.data
    if dtype == "tree":
        return _from_tree(flat)
    if dtype == "png":
        return Image.open(io.BytesIO(flat.data), formats=["PNG"]).copy()
    if dtype in _ENCODED:
        text = str(flat.data, "utf-8", "surrogatepass")
        return text if dtype == "str" else json.loads(text)
    words, numbers = _parse_dtype(dtype)
    array = flat.view(numbers).reshape(shape)
    if not words:
        return array
    if words[0] == "int32":
        return array.astype(np.int32)
    if words[0] == "pil":
        return Image.frombytes(words[1], (shape[1], shape[0]), flat.data)
    return array.copy()[()] if words[0] == "scalar" else _tensor(array.copy(), *words[1:])


def _tensor(array: NDArray[Any], name: str, dtype: str | None = None) -> Any:
    import torch

    tensor = torch.from_numpy(array).view(torch.bfloat16) if dtype else torch.from_numpy(array)
    if name not in _TENSORS[1:]:
        return tensor
    from torchvision import tv_tensors

    return tensor.as_subclass(getattr(tv_tensors, name))
