"""Decodes image files to RGB pixels, with simplejpeg or Pillow."""

import contextlib
import io
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ppa.errors import BadValueError, Error
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.decoders.pillow_settings import pixel_limit

R = TypeVar("R")
Pixels = NDArray[np.uint8]

_RUN_GHOSTSCRIPT = ("EPS", "IPTC")
"""Pillow reads EPS by running it in Ghostscript, and an IPTC file may wrap an EPS."""
_PNG_SIGNATURE, _PNG_METADATA = b"\x89PNG\r\n\x1a\n", (b"iCCP", b"iTXt", b"tEXt", b"zTXt")


def to_rgb(image: Image.Image) -> Pixels:
    """The pixels that `image.convert("RGB")` gives, as an array."""
    image.load()
    image.info.pop("transparency", None)  # alpha is dropped anyway; this spares a warning
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def decode_image(
    data: EncodedBytes, max_pixels: int | None, convert: Callable[[Image.Image], Pixels] = to_rgb
) -> Pixels:
    """Decode by content, whatever the file was called, to the pixels that Pillow gives."""
    if data[:2] == b"\xff\xd8":
        # simplejpeg releases the GIL throughout. Pillow judges whatever it complains about.
        with contextlib.suppress(ValueError, KeyError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if within_pixel_limit(height, width, max_pixels) and colours not in ("CMYK", "YCCK"):
                return np.asarray(simplejpeg.decode_jpeg(data))
    if not len(data):
        raise BadValueError("the file is empty")
    try:
        return _with_pillow(data, max_pixels, convert)
    except (Error, MemoryError):
        raise
    except UnidentifiedImageError:
        reason = "it is not an image in a format that Pillow knows, or its header is damaged"
    except Image.DecompressionBombError:
        reason = f"it is more than {_limit_in_words(max_pixels)}"
    except Exception as error:  # each format's reader has errors of its own
        truncated = "truncated" in str(error).lower()
        reason = "the file ends early" if truncated else str(error).rstrip(".") or repr(error)
    raise BadValueError(reason)


def exif_orientation(data: EncodedBytes, max_pixels: int | None = None) -> int:
    """The file's EXIF orientation, from 1 for upright to 8."""

    def tag_of(image: Image.Image) -> int:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow turns a TIFF by itself as it decodes it.
        return int(tag) if tag in range(1, 9) and image.format != "TIFF" else 1

    with contextlib.suppress(Exception):
        return _with_pillow(data, max_pixels, tag_of)
    return 1  # damaged tags say nothing


def apply_orientation(pixels: Pixels, tag: int) -> Pixels:
    turned = pixels.transpose(1, 0, 2) if tag > 4 else pixels
    rows, columns = -1 if tag in (3, 4, 7, 8) else 1, -1 if tag in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(turned[::rows, ::columns])


def _limit(max_pixels: int | None) -> int | None:
    """The pixel limit. Pillow's, the default, is twice the size at which it warns."""
    pillows = Image.MAX_IMAGE_PIXELS
    return max_pixels or (None if pillows is None else int(2 * pillows))


def within_pixel_limit(height: int, width: int, max_pixels: int | None) -> bool:
    limit = _limit(max_pixels)
    return limit is None or height * width <= limit


def _limit_in_words(max_pixels: int | None) -> str:
    default = "" if max_pixels else " (by default, twice PIL's Image.MAX_IMAGE_PIXELS)"
    return f"max_pixels, which is {_limit(max_pixels):,}{default}"


def _with_pillow(data: EncodedBytes, max_pixels: int | None, read: Callable[[Image.Image], R]) -> R:
    """Open the file and `read` it, past those of Pillow's limits that need not apply."""

    def attempt() -> R:
        with Image.open(io.BytesIO(data)) as image:
            if image.format in _RUN_GHOSTSCRIPT:
                raise BadValueError(
                    f"it is {image.format}, for which Pillow may run Ghostscript, and ppa starts "
                    "no program for a file; convert it to PNG"
                )
            if not within_pixel_limit(image.height, image.width, max_pixels):
                size = f"{image.width}×{image.height}"
                raise BadValueError(f"{size} is more than {_limit_in_words(max_pixels)}")
            return read(image)

    try:
        try:
            return attempt()
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            if max_pixels is None:
                raise
        with pixel_limit(max_pixels):
            return attempt()
    except ValueError:  # which Pillow also raises for a large colour profile or text
        if data[:8] != _PNG_SIGNATURE or len(bare := _without_metadata(data)) == len(data):
            raise
    return _with_pillow(bare, max_pixels, read)


def _without_metadata(png: EncodedBytes) -> bytes:
    """A PNG without its colour profile and texts, on which no pixel depends."""
    kept, at = [png[:8]], 8
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        if png[at + 4 : at + 8] not in _PNG_METADATA:
            kept.append(png[at:end])
        at = end
    return b"".join(kept)
