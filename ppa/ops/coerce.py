"""Values from users' code or tables, checked and brought into the form that an op takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from ppa.errors import BadValueError
from ppa.spec.fields import FORMS, Form


def describe(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"PIL {value.mode} {value.height}×{value.width}"
    if isinstance(value, memoryview) or not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return "bytes" if isinstance(value, memoryview) else type(value).__name__
    return f"{value.dtype} {'×'.join(map(str, value.shape))}".rstrip()


def coerce(value: Any, forms: Sequence[Form]) -> Any:
    if isinstance(value, bytes | memoryview | str):
        if ("text" if isinstance(value, str) else "bytes") in forms:
            return value
    elif not isinstance(value, Image.Image) or value.mode in ("RGB", "L"):
        for form in forms:
            if (array := _as_array(value, form)) is not None:
                return array
    needs = " or ".join(FORMS[form].words for form in forms)
    raise BadValueError(f"it needs {needs}, but got {describe(value)}")


def exactly(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """The array, if `dtype` can hold its integers. Floats may be rounded."""
    if array.dtype.kind in "iu" and array.size:
        is_float = np.dtype(dtype).kind == "f"
        most = 2 ** (np.finfo(dtype).nmant + 1) if is_float else np.iinfo(dtype).max
        if abs(worst := max(int(array.min()), int(array.max()), key=abs)) > most:
            raise BadValueError(f"it has the number {worst}, which {dtype} can't hold exactly")
    return array


def _as_array(value: Any, form: Form) -> Any:
    wanted = FORMS[form]
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if form == "pixels":
        array = array[:, :, None] if array.ndim == 2 else array
        fits = array.dtype == np.uint8 and array.shape[2:] in ((1,), (3,)) and array.size > 0
    else:
        kinds = {"tokens": "iu", "signal": "iuf"}.get(form, "f")
        fits = array.ndim == wanted.rank > 0 and array.dtype.kind in kinds
    if not fits:
        return None
    if form == "tensor" and array.shape[2] in (1, 3) and array.shape[0] > 4:
        raise BadValueError(f"floats need their channels first, but it got {describe(value)}")
    array = array if array.dtype == wanted.dtype else exactly(array, wanted.dtype)
    # Writeable too, or numba would compile each kernel a second time.
    return np.require(array, wanted.dtype, ["C", "W"])
