"""The ops of the inexact rewrites."""

import contextlib
from typing import Any

import numpy as np
import simplejpeg

from ppa.errors import BadValueError
from ppa.native import kernel
from ppa.ops import decode, image
from ppa.ops.image import Array, Pixels
from ppa.ops.jpeg import Encoded
from ppa.ops.kernels.vectors import F16, F32, address_of, convert, load, store
from ppa.ops.table import Draws, implements
from ppa.spec import lossy as spec
from ppa.spec.image import Resize

_JPEG_SIDE = 65_500


@implements(spec.ScaledDecode)
def scaled_decode(stage: spec.ScaledDecode, data: Encoded, draws: Draws) -> Pixels:
    with contextlib.suppress(ValueError, KeyError):  # the exact decoder takes or judges the rest
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        scales = [scale for scale in (8, 4, 2) if min(height, width) >= scale * stage.side]
        allowed = decode.within_limit(height, width, stage.max_pixels)
        if scales and allowed and colours not in ("CMYK", "YCCK"):
            rows, columns = -(-height // scales[0]), -(-width // scales[0])
            pixels: Pixels = simplejpeg.decode_jpeg(data, min_height=rows, min_width=columns)
            return image.oriented(stage, data, pixels)
    return image.decode_image(stage, data, draws)


@implements(spec.Cap)
def cap(stage: spec.Cap, pixels: Pixels, draws: Draws) -> Pixels:
    if min(pixels.shape[:2]) <= stage.side:
        return pixels
    return image.resize(Resize(size=stage.side), pixels, draws)


@implements(spec.ToJpeg)
def to_jpeg(stage: spec.ToJpeg, pixels: Pixels, _: Draws) -> bytes:
    if max(pixels.shape) > _JPEG_SIDE:
        raise BadValueError(f"a JPEG's sides can't be over {_JPEG_SIDE:,} pixels")
    colours = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
    return bytes(simplejpeg.encode_jpeg(pixels, stage.quality, *colours, fastdct=False))


@implements(spec.FromJpeg)
def from_jpeg(stage: spec.FromJpeg, data: Encoded, draws: Draws) -> Pixels:
    return np.ascontiguousarray(image.decode_image(stage, data, draws)[:, :, : stage.shape[2]])


@implements(spec.ToFloat16)
def to_float16(_stage: spec.ToFloat16, values: Array, _: Draws) -> Array:
    try:
        with np.errstate(over="raise"):
            return values.astype(np.float16)
    except FloatingPointError:
        raise BadValueError("it has a number past 65,504, which float16 can't hold") from None


@kernel
def _widen(halves: Any, out: Any) -> None:
    """NumPy converts one number at a time."""
    source, target, whole = address_of(halves), address_of(out), len(out) - len(out) % 8
    for item in range(0, whole, 8):
        store(target + 4 * item, convert(load(source + 2 * item, F16, 8), F32))
    for item in range(whole, len(out)):
        store(target + 4 * item, convert(load(source + 2 * item, F16, 1), F32))


@implements(spec.FromFloat16)
def from_float16(stage: spec.FromFloat16, halves: Array, _: Draws) -> Array:
    out = np.empty(halves.shape, np.float32)
    _widen(halves.reshape(-1).view(np.uint16), out.reshape(-1))
    return out.astype(stage.dtype, copy=False)
