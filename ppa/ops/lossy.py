"""The ops that inexact rewrites add: scaled decoding, a size cap, JPEG and float16."""

import contextlib
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ppa.errors import BadValueError
from ppa.native import kernel
from ppa.ops.decoders import image_files
from ppa.ops.decoders.image_files import Pixels
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.image_decoding import DecodeImage
from ppa.ops.kernels.vectors import F16, F32, address_of, convert, load, store
from ppa.ops.resizing import Resize
from ppa.pipeline.fields import (
    Audio,
    Bytes,
    Embeddings,
    FieldType,
    Image,
    ImageTensor,
    Signal,
    Spectrogram,
)
from ppa.pipeline.kinds import Draws, Map

FLOAT_TYPES = (ImageTensor, Audio, Spectrogram, Embeddings, Signal)
_JPEG_SIDE = 65_500


@kernel
def _widen(halves: Any, out: Any) -> None:
    """Convert float16 to float32 in vectors, where NumPy takes one number at a time."""
    source, target, whole = address_of(halves), address_of(out), len(out) - len(out) % 8
    for item in range(0, whole, 8):
        store(target + 4 * item, convert(load(source + 2 * item, F16, 8), F32))
    for item in range(whole, len(out)):
        store(target + 4 * item, convert(load(source + 2 * item, F16, 1), F32))


class ScaledDecode(DecodeImage, in_specs=False):
    """Decodes a JPEG at 1/2, 1/4 or 1/8 scale, as long as its shorter side stays `side`."""

    key = "scaled_decode"

    side: int

    @property
    def is_plain(self) -> bool:
        return False

    def apply(self, data: EncodedBytes, draws: Draws) -> Pixels:
        with contextlib.suppress(ValueError, KeyError):  # the exact decoder judges the rest
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            scales = [scale for scale in (8, 4, 2) if min(height, width) >= scale * self.side]
            allowed = image_files.within_pixel_limit(height, width, self.max_pixels)
            if scales and allowed and colours not in ("CMYK", "YCCK"):
                rows, columns = -(-height // scales[0]), -(-width // scales[0])
                pixels: Pixels = simplejpeg.decode_jpeg(data, min_height=rows, min_width=columns)
                return self.upright(data, pixels)
        return super().apply(data, draws)


class Cap(Map, in_specs=False):
    """Shrinks an image whose shorter side is over `side`."""

    key = "cap"
    accepts = (Image,)

    side: int

    def apply(self, pixels: Pixels, draws: Draws) -> Pixels:
        if min(pixels.shape[:2]) <= self.side:
            return pixels
        smaller: Pixels = Resize(size=self.side).apply(pixels, draws)
        return smaller


class ToJpeg(Map, in_specs=False):
    """Encodes pixels as a JPEG, for a smaller store."""

    key = "to_jpeg"
    accepts = (Image,)

    quality: int

    def output(self, value: FieldType) -> FieldType:
        return Bytes()

    def apply(self, pixels: Pixels, draws: Draws) -> bytes:
        if max(pixels.shape) > _JPEG_SIDE:
            raise BadValueError(f"a JPEG's sides can't be over {_JPEG_SIDE:,} pixels")
        colours = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        return bytes(simplejpeg.encode_jpeg(pixels, self.quality, *colours, fastdct=False))


class FromJpeg(DecodeImage, in_specs=False):
    """Undoes `ToJpeg`, whose input had `shape`."""

    key = "from_jpeg"

    shape: tuple[int | None, ...]

    def output(self, value: FieldType) -> FieldType:
        return Image(self.shape)

    def apply(self, data: EncodedBytes, draws: Draws) -> Pixels:
        return np.ascontiguousarray(super().apply(data, draws)[:, :, : self.shape[2]])


class ToFloat16(Map, in_specs=False):
    """Rounds floats to float16. The field keeps its type, since only `FromFloat16` sees it."""

    key = "to_float16"
    accepts = FLOAT_TYPES

    def apply(self, values: NDArray[Any], draws: Draws) -> NDArray[Any]:
        try:
            with np.errstate(over="raise"):
                return values.astype(np.float16)
        except FloatingPointError:
            raise BadValueError("it has a number past 65,504, which float16 can't hold") from None


class FromFloat16(Map, in_specs=False):
    """Converts stored float16 values back to the `dtype` that they had before `ToFloat16`."""

    key = "from_float16"
    accepts = FLOAT_TYPES

    dtype: str

    def apply(self, halves: NDArray[Any], draws: Draws) -> NDArray[Any]:
        out = np.empty(halves.shape, np.float32)
        _widen(halves.reshape(-1).view(np.uint16), out.reshape(-1))
        return out.astype(self.dtype, copy=False)
