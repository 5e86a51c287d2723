"""Collating samples: a field of numbers becomes one array, padded if need be, and others lists."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.engine.buffers import Lend
from ppa.engine.steps import Sample, copy_if_view
from ppa.errors import InputError
from ppa.pipeline.fields import ANY, Fields, FieldType
from ppa.pipeline.kinds import SampleList

Stack = Callable[[list[Any]], Any]
_EXACT = np.float64(2**53)
"""Below this, a float64 holds every integer."""


def _rounds(values: Any, array: NDArray[Any]) -> bool:
    """Whether `array` has floats for integers of `values` that are too large for them."""
    if array.dtype.kind != "f" or not (large := np.argwhere(np.abs(array) >= _EXACT)).size:
        return False
    originals = (functools.reduce(operator.getitem, place, values) for place in large.tolist())
    return any(np.asarray(original).dtype.kind in "iu" for original in originals)


def as_numbers(value: Any) -> NDArray[Any] | None:
    """The value as an array, if it is numbers that one array holds exactly."""
    if isinstance(value, str | bytes | memoryview | dict | None):
        return None
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(value)).dtype.kind in "biufc":
            return None if isinstance(value, list | tuple) and _rounds(value, array) else array
    return None


def numbers_among(values: Iterable[Any]) -> list[NDArray[Any]]:
    """The values that are numbers, as arrays. An empty list is shaped like the others."""
    arrays = [array for array in map(as_numbers, values) if array is not None]
    inner = next((array.shape[1:] for array in arrays if array.ndim > 1), ())
    return [array.reshape(0, *inner) if array.shape == (0,) else array for array in arrays]


def differing_axes(arrays: Sequence[NDArray[Any]]) -> list[int]:
    shapes = {array.shape for array in arrays}
    return [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]


def _promoted(values: list[Any], stack: Stack) -> NDArray[Any] | None:
    """Numbers of differing types as `stack` batches them. None if they are alike, or it can't."""
    if len({(type(value), getattr(value, "dtype", None)) for value in values}) > 1:
        with contextlib.suppress(TypeError, ValueError, RuntimeError, AttributeError):
            return np.asarray(stack(values))
    return None


def loaded_dtype(dtype: np.dtype[Any], kind: FieldType) -> np.dtype[Any]:
    wider = kind.batch_dtype
    return np.dtype(wider) if wider and np.can_cast(dtype, wider) else dtype


def widened(sample: Sample, types: Fields) -> Sample:
    """A single sample, with each array in the dtype that it has in a batch."""
    return sample | {
        name: value.astype(loaded_dtype(value.dtype, kind), copy=False)
        for name, kind in types.items()
        if kind.batch_dtype and isinstance(value := sample.get(name), np.ndarray)
    }


def _columns(samples: Sequence[Sample]) -> Iterator[tuple[str, list[Any]]]:
    for field in sorted({name for sample in samples for name in sample}):
        if any(field not in sample for sample in samples):
            raise InputError(f'only some samples have the field "{field}". Give it to all.')
        yield field, [sample[field] for sample in samples]


def as_lists(samples: Sequence[Sample], types: Fields) -> Sample:
    """The samples as a batch in which each field is a list."""
    columns = _columns([widened(sample, types) for sample in samples])
    return {field: SampleList(map(copy_if_view, values)) for field, values in columns}


def collate(
    samples: Sequence[Sample],
    ragged: Mapping[str, list[int]],
    lend: Lend,
    stack: Stack | None = None,
    types: Fields | None = None,
) -> Sample:
    """The samples as a batch. A field that is ragged, here or by `ragged`, gains `<field>_length`.

    Numbers of differing types are promoted by `stack` if it is given, and otherwise as in NumPy.
    """
    batch: Sample = {}
    for field, values in _columns(samples):
        arrays = numbers_among(values)
        if stack and len(arrays) == len(values) and (same := _promoted(values, stack)) is not None:
            values = arrays = list(map(np.asarray, same))
        if len(arrays) < len(values) or len({array.ndim for array in arrays}) > 1:
            batch[field] = [bytes(v) if isinstance(v, memoryview) else v for v in values]
        elif arrays[0].ndim == 0:
            column = np.array(arrays)
            batch[field] = values if _rounds(values, column) else column
        else:
            kind = (types or {}).get(field, ANY)
            padded = _padded(field, arrays, ragged.get(field, []), lend, kind)
            if len(padded) > 1 and f"{field}_length" in samples[0]:
                raise InputError(
                    f'the field "{field}" is padded, and its lengths go in "{field}_length", but '
                    "the samples have a field of that name. Rename it, or leave it out."
                )
            batch |= padded
    return batch


def _padded(
    field: str, arrays: list[NDArray[Any]], ragged: list[int], lend: Lend, kind: FieldType
) -> Sample:
    shapes = np.array([array.shape for array in arrays], np.int64)
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}  # [] is float
    dtype = loaded_dtype(np.result_type(*dtypes).newbyteorder("="), kind)
    padding = 0 if kind.padding < 0 and dtype.kind != "i" else kind.padding
    out = lend(field, (len(arrays), *shapes.max(axis=0).tolist()), dtype)
    for slot, array in zip(out, arrays, strict=True):
        for axis in range(array.ndim if array.shape != slot.shape else 0):
            slot[*map(slice, array.shape[:axis]), array.shape[axis] :] = padding
        slot[tuple(map(slice, array.shape))] = array
    axes = sorted({*ragged, *differing_axes(arrays)})
    lengths = shapes[:, axes[0] if len(axes) == 1 else axes].copy()
    return {field: out} | ({f"{field}_length": lengths} if axes else {})
