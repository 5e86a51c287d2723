"""The shapes that ops give, where those can be had without running the ops.

These are shortcuts only: each gives exactly the shape of the op's real output.
"""

import contextlib
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from ppa.ops.audio import DecodeAudio, FrequencyMask, LogMel, TimeMask
from ppa.ops.decoders.audio_length import stated_length
from ppa.ops.image_decoding import DecodeAsImageFolder, DecodeImage
from ppa.ops.lossy import FromFloat16, ToFloat16
from ppa.ops.normalize import Normalize
from ppa.ops.resizing import Resize
from ppa.ops.text import Embed
from ppa.pipeline.definitions import Stage
from ppa.pipeline.grouping import Shape

ShapeRule = Callable[[Shape], Shape]
"""The shape of an op's output, given that of its input."""
HeaderRule = Callable[[bytes], Shape | None]
"""The shape of a decoder's output, given the file. None if the file has to be decoded."""

KEEP_SHAPES = (TimeMask, FrequencyMask, ToFloat16, FromFloat16)


def shape_rule(stage: Stage) -> ShapeRule | None:
    if isinstance(stage, KEEP_SHAPES):
        return lambda shape: shape
    if isinstance(stage, LogMel):
        return lambda shape: (stage.frames(shape[0]), stage.bins)
    if isinstance(stage, Embed):
        return lambda shape: (*shape, stage.width)
    if isinstance(stage, Resize):
        return lambda shape: (*stage.size_for(*shape[:2]), shape[2])
    if isinstance(stage, Normalize):
        return lambda shape: (shape[2], *shape[:2])
    return None


def header_rule(stage: Stage) -> HeaderRule | None:
    if isinstance(stage, DecodeAudio) and not stage.salvage:
        return lambda data: (length,) if (length := stated_length(data, stage.rate)) else None
    if type(stage) in (DecodeImage, DecodeAsImageFolder) and isinstance(stage, DecodeImage):
        return lambda data: _image_shape(stage, data)
    return None


def _image_shape(stage: DecodeImage, data: bytes) -> Shape | None:
    # Whatever is wrong with a file, the decoder is left to say so.
    with contextlib.suppress(Exception):
        width, height = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP")).size
        is_turned = stage.upright(data, np.empty((1, 2, 3), np.uint8)).shape[0] == 2
        return (width, height, 3) if is_turned else (height, width, 3)
    return None
