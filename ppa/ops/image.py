"""The image ops, one sample at a time. Each takes and returns a C-contiguous array.

An op never changes its input, which may be the store's own memory.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ppa.errors import BadValueError
from ppa.ops import decode, depth, fused
from ppa.ops.jpeg import Encoded
from ppa.ops.kernels import color, windows
from ppa.ops.table import Draws, implements
from ppa.spec import image as spec
from ppa.spec.registry import Stage

Array = NDArray[Any]
Pixels = NDArray[np.uint8]


def _size(image: Array) -> tuple[int, int]:
    """Height and width, of pixels (channels last) or of a tensor (channels first)."""
    return (image.shape[0], image.shape[1]) if image.dtype == np.uint8 else image.shape[1:]


def _window(image: Array, corner: list[int], size: tuple[int, int]) -> Array:
    """A copy of `size` from `corner` on, with zeros where that lies outside the image."""
    inside, outside = [], []
    for first, length, has in zip(corner, size, _size(image), strict=True):
        start = max(first, 0)
        stop = max(min(first + length, has), start)
        inside.append(slice(start, stop))
        outside.append(slice(start - first, stop - first))
    pixels = image.dtype == np.uint8
    out = np.zeros((*size, image.shape[2]) if pixels else (len(image), *size), image.dtype)
    channels = [] if pixels else [slice(None)]
    out[*channels, *outside] = image[*channels, *inside]
    return out


@functools.lru_cache(256)
def _alone(stage: Stage, channels: int) -> fused.Pass:
    output = fused.TENSORS if isinstance(stage, spec.Normalize) else fused.PIXELS
    return fused.Pass([stage], channels, output)


def _resized(
    stage: spec.Resize | spec.RandomResizedCrop, image: Pixels, size: tuple[int, int], draws: Draws
) -> Pixels:
    height, width, channels = image.shape
    if size[0] * size[1] > spec.MAX_PIXELS:
        raise BadValueError(f"its {width}×{height} pixels would grow to {size[1]}×{size[0]}")
    made = _alone(stage, channels).of_one(image, size, draws) if fused.can_lead(stage) else None
    if made is not None:
        return made
    # Pillow has the other filters, and the precision to shrink by more than 32 times.
    if isinstance(stage, spec.RandomResizedCrop):
        top, left, height, width = windows.random_window(fused.link(stage), height, width, draws)
        image = image[top : top + height, left : left + width]
    picture = Image.fromarray(image if channels == 3 else image[:, :, 0])
    resized = picture.resize(size[::-1], Image.Resampling[stage.interpolation.upper()])
    return np.array(resized).reshape(*size, channels)


def oriented(stage: spec.DecodeImage, data: Encoded, pixels: Pixels) -> Pixels:
    if stage.exif == "ignore":
        return pixels
    return decode.upright(pixels, decode.orientation(data, stage.max_pixels))


@implements(spec.DecodeImage)
@implements(spec.DecodeAsImageFolder)
def decode_image(stage: spec.DecodeImage, data: Encoded, _: Draws) -> Pixels:
    convert = functools.partial(depth.to_eight_bits, stage)
    return oriented(stage, data, decode.decode_image(data, stage.max_pixels, convert))


@implements(spec.Resize)
def resize(stage: spec.Resize, image: Pixels, draws: Draws) -> Pixels:
    return _resized(stage, image, stage.size_for(*_size(image)), draws)


@implements(spec.CenterCrop)
def center_crop(stage: spec.CenterCrop, image: Array, _: Draws) -> Array:
    spare = [has - needs for has, needs in zip(_size(image), stage.size, strict=True)]
    corner = [
        windows.crop_offset(windows.CENTER_CROP, n, 0.0) if n > 0 else -(-n // 2) for n in spare
    ]
    return _window(image, corner, stage.size)


@implements(spec.RandomCrop)
def random_crop(stage: spec.RandomCrop, image: Array, draws: Draws) -> Array:
    height, width = (side + 2 * stage.padding for side in _size(image))
    if height < stage.size[0] or width < stage.size[1]:
        raise BadValueError(
            f"the image is {width}×{height}, smaller than the crop of "
            f"{stage.size[1]}×{stage.size[0]}; a resize before this stage would make it fit"
        )
    corner = [
        windows.crop_offset(windows.RANDOM_CROP, has - needs, draws[axis]) - stage.padding
        for axis, (has, needs) in enumerate(zip((height, width), stage.size, strict=True))
    ]
    return _window(image, corner, stage.size)


@implements(spec.RandomResizedCrop)
def random_resized_crop(stage: spec.RandomResizedCrop, image: Pixels, draws: Draws) -> Pixels:
    return _resized(stage, image, stage.size, draws)


@implements(spec.RandomFlip)
def random_flip(stage: spec.RandomFlip, image: Array, draws: Draws) -> Any:
    if draws[0] >= stage.p:
        return image
    if stage.direction == "horizontal" and image.dtype == np.uint8:  # NumPy is slow at this
        return _alone(stage, image.shape[2]).of_one(image, _size(image), draws)
    axis = (stage.direction == "horizontal") + (image.dtype != np.uint8)
    return np.flip(image, axis).copy()


@implements(spec.Grayscale)
def grayscale(stage: spec.Grayscale, image: Pixels, _: Draws) -> Pixels:
    grey = _grey(image)
    return grey if stage.channels == 1 else np.repeat(grey, 3, axis=2)


def _grey(image: Pixels) -> Pixels:
    if image.shape[2] == 1:
        return image
    grey = np.empty((*_size(image), 1), np.uint8)
    color.to_luma(image.reshape(-1), grey.reshape(-1))
    return grey


@implements(spec.ColorJitter)
def color_jitter(stage: spec.ColorJitter, image: Pixels, draws: Draws) -> Pixels:
    image = image.copy()
    flat, coloured = image.reshape(-1), image.shape[2] == 3
    for change in np.argsort(draws[4:]).tolist():
        strength = (stage.brightness, stage.contrast, stage.saturation, stage.hue)[change]
        if not strength:
            continue
        least = max(1 - strength, 0)
        factor = least + (1 + strength - least) * draws[change]
        if change == 0:
            color.scale_from(flat, 0.0, factor)
        elif change == 1:
            color.scale_from(flat, float(int(_grey(image).mean() + 0.5)), factor)
        elif change == 2 and coloured:
            color.saturate(flat, factor)
        elif coloured:
            color.turn_hue(flat, factor - 1)
    return image


@implements(spec.Normalize)
def normalize(stage: spec.Normalize, image: Pixels, _: Draws) -> Any:
    channels = image.shape[2]
    if {len(stage.mean), len(stage.std)} - {1, channels}:
        raise BadValueError(f"mean and std don't fit the image's {channels} channel(s)")
    return _alone(stage, channels).of_one(image, _size(image))
