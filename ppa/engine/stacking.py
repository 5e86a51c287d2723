"""Copying stored arrays of one shape into a batch a chunk at a time, with no Python for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.engine.plan import Plan
from ppa.engine.sample_index import SampleIndex
from ppa.sources.catalog import Positions
from ppa.store.packed import PackedValues, ValueLayout
from ppa.store.values import number_types


class ArrayForm(NamedTuple):
    """The shape and dtype that a field has in every sample."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _common_form(layout: ValueLayout) -> ArrayForm | None:
    types = list(map(number_types, layout.dtypes))
    dtypes, forms = {it[1] for it in types if it}, layout.table[:, 2:]
    if None in types or len(dtypes) > 1 or (forms.min(axis=0) != forms.max(axis=0)).any():
        return None
    rank, *shape = forms[0].tolist()
    return ArrayForm(tuple(shape[:rank]), dtypes.pop()) if layout.lengths[0] else None


def uniform_fields(sample_index: SampleIndex, plans: Sequence[Plan]) -> dict[str, ArrayForm]:
    """The fields that are stored as arrays of one shape and dtype, and that no plan works on."""
    if len(stores := sample_index.stores) < len(sample_index.members):
        return {}
    stored = set.intersection(*(set(part.fields) for it in stores for part in it.manifest.parts))
    for plan in plans:
        stored -= {name for name in stored for step in plan.steps if step.touches(name)}
        stored -= plan.fused.keys()
    forms = {name: {_common_form(it.index.fields[name].layout) for it in stores} for name in stored}
    return {name: form for name, (form, *others) in sorted(forms.items()) if form and not others}


def stack_into(batch: NDArray[Any], slots: Positions, values: PackedValues) -> None:
    """Write each value to its slot, converted to the batch's dtype."""
    codes, shape = values.layout.table[:, 1], batch.shape[1:]
    for code, name in enumerate(values.layout.dtypes):
        own = codes == code
        if not (len(starts := values.starts[own]) and (types := number_types(name))):
            continue
        strides = tuple(it // batch.itemsize * types[0].itemsize for it in batch.strides[1:])
        # A value at every byte of the buffer, from which one index takes those that are there.
        count = int(starts.max()) + 1
        everywhere = np.ndarray((count, *shape), types[0], values.buffer, strides=(1, *strides))
        batch[_as_slice(slots[own])] = everywhere[_as_slice(starts)]


def _as_slice(places: Positions) -> Positions | slice:
    """A slice, which saves a copy, if the places rise evenly."""
    first, last = int(places[0]), int(places[-1])
    step = (last - first) // (len(places) - 1) if len(places) > 1 else 1
    is_even = step > 0 and places.tobytes() == np.arange(first, last + 1, step).tobytes()
    return slice(first, last + 1, step) if is_even else places
