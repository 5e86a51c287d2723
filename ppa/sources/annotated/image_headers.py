"""Reading the size that an image will decode to, from its file's header alone."""

import contextlib

import numpy as np
import simplejpeg

from ppa.errors import BadValueError
from ppa.ops.decoders import image_files
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.image_decoding import DecodeImage

Size = tuple[int, int]
"""Height and width."""

_FIRST_SIDEWAYS_TAG = 5
_PNG_TAG_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def coded_size(data: EncodedBytes, max_pixels: int | None = None) -> Size:
    """The size before any EXIF rotation. Raises `BadValueError` if the file is no image."""
    if data[:2] == b"\xff\xd8":
        with contextlib.suppress(ValueError, KeyError):
            height, width, *_ = simplejpeg.decode_jpeg_header(data)
            return height, width
    width, height = image_files.decode_image(data, max_pixels, lambda it: np.array(it.size))
    return int(height), int(width)


def orientation_of(data: EncodedBytes, max_pixels: int | None) -> int:
    """The EXIF orientation. Pillow would decode a whole PNG to find that it has no such chunk."""
    is_png = data[:4] == b"\x89PNG"
    if is_png and not any(map(bytes(data).__contains__, _PNG_TAG_MARKS)):
        return 1
    return image_files.exif_orientation(data, max_pixels)


def turned_size(size: Size, orientation: int) -> Size:
    return size[::-1] if orientation >= _FIRST_SIDEWAYS_TAG else size


def decoded_size(data: EncodedBytes, decoder: DecodeImage) -> Size:
    size = coded_size(data, decoder.max_pixels)
    if decoder.exif == "ignore":
        return size
    return turned_size(size, orientation_of(data, decoder.max_pixels))


def require_size(data: EncodedBytes, decoder: DecodeImage, expected: Size, source: str) -> None:
    """Refuse an image that does not decode to the size that `source`, a file, has for it."""
    if (size := decoded_size(data, decoder)) == expected:
        return
    reason = f"it is {size[1]}×{size[0]}, but {expected[1]}×{expected[0]} in {source}"
    if turned_size(size, image_files.exif_orientation(data, decoder.max_pixels)) == expected:
        other = "apply" if decoder.exif == "ignore" else "ignore"
        reason += f"; it has an EXIF rotation, so give {decoder.name} exif: {other}"
    raise BadValueError(reason)


def require_same_turn(
    data: EncodedBytes, decoder: DecodeImage, annotated: str | None, has_size: bool = True
) -> None:
    """Refuse a photograph with an EXIF rotation, unless it is decoded as it was annotated.

    `annotated` is the source's `exif`. Without it, only a size that the rotation changes can tell.
    """
    if annotated == decoder.exif or (orientation := orientation_of(data, decoder.max_pixels)) == 1:
        return
    if annotated:
        raise BadValueError(
            f"it has an EXIF rotation, and its labels are for exif: {annotated}; give "
            f"{decoder.name} that option, or if they are not, give the source exif: {decoder.exif}"
        )
    size = coded_size(data, decoder.max_pixels)
    if not has_size or turned_size(size, orientation) == size:
        raise BadValueError(
            "it has an EXIF rotation, and nothing shows whether it was annotated before or after "
            f"that; give the source and {decoder.name} both exif: apply, or both exif: ignore"
        )
