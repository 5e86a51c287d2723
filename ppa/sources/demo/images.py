"""Generating photo-like images for the demos."""

import io
import struct
import zlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

_IMAGENET_SIZES = ((500, 375), (500, 375), (500, 333), (375, 500), (500, 400))
_CAMERA_SIZE = (2592, 1728)


def scene(random: np.random.Generator, size: tuple[int, int], noise: float) -> NDArray[np.float32]:
    """Soft colours, sharp edges, and texture at every scale, as a photograph has."""
    width, height = size
    colours = Image.fromarray(random.integers(40, 216, (3, 4, 3), np.uint8))
    picture = colours.resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture, "RGBA")
    for _ in range(30):
        corners = random.uniform(0, size) + random.normal(0, max(size) / 10, (4, 2))
        draw.polygon(corners.ravel().tolist(), fill=(*random.integers(0, 256, 3).tolist(), 170))
    texture = random.standard_normal((height, width), np.float32) * noise * random.uniform(5, 14)
    for grain in (3, 9):
        coarse = random.standard_normal((height // grain, width // grain), np.float32) * 8
        texture += np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR))
    return np.asarray(np.asarray(picture) + texture[:, :, None], np.float32).clip(0, 255)


def jpeg(pixels: NDArray[np.float32]) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(encoded, "JPEG", quality=92, subsampling=0)
    return encoded.getvalue()


def photo(random: np.random.Generator) -> bytes:
    return jpeg(scene(random, _IMAGENET_SIZES[random.integers(len(_IMAGENET_SIZES))], noise=1))


def large_jpeg(random: np.random.Generator) -> bytes:
    return jpeg(scene(random, _CAMERA_SIZE, noise=0.4))


def large_png(random: np.random.Generator) -> bytes:
    return png16((scene(random, _CAMERA_SIZE, noise=0.4) * 16).astype(np.uint16) * np.uint16(16))


def png16(pixels: NDArray[np.uint16]) -> bytes:
    """Encode a 16-bit colour PNG, which Pillow can't. Rows are stored as differences."""
    height, width, _ = pixels.shape
    rows = pixels.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(filtered.data, 1),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
