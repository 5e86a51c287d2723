"""The op that decodes image files."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ppa.ops.decoders import bit_depth, image_files, jpeg
from ppa.ops.decoders.bit_depth import EIGHT_BITS
from ppa.ops.decoders.image_files import Pixels
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.pipeline.definitions import Stage, ascending
from ppa.pipeline.fields import Bytes, FieldType, Image
from ppa.pipeline.kinds import Draws, Map
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python


def _distinct(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] == pair[1]:
        raise ValueError("the ends must differ")
    return pair


Level = Annotated[float, Field(strict=True)]
GreyRange = Annotated[tuple[Level, Level], AfterValidator(ascending), AfterValidator(_distinct)]


class DecodeImage(Map):
    """Decodes an image file to RGB pixels: uint8, height × width × 3."""

    key = "decode_image"
    work = "decode"
    accepts = (Bytes,)
    endings = (
        *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".jpe", ".mpo", ".apng", ".jp2", ".j2k", ".jpx", ".dib"),
        *(".tga", ".qoi", ".pcx", ".dds", ".sgi", ".heic", ".heif", ".jxl"),
    )

    max_pixels: Annotated[int, Field(strict=True, gt=0)] | None = None
    """A larger image is refused before it is decoded. By default, Pillow's own limit holds."""
    grey_range: GreyRange | None = Field(None, description="[black, white], as in [0, 4095]")
    """The values that become 0 and 255, in grey images of more than 8 bits."""
    exif: Literal["ignore", "apply"] = "ignore"
    """Whether to turn a photograph as its EXIF tag says. Pillow and torchvision do not."""

    @property
    def is_plain(self) -> bool:
        """Whether it gives a JPEG's pixels just as they are coded."""
        return self.exif == "ignore"

    def output(self, value: FieldType) -> FieldType:
        return Image((None, None, 3))

    def identity(self) -> dict[str, Any]:
        options = super().identity()
        if self.max_pixels == 150_000_000:  # which no store's fingerprint spells out
            del options["max_pixels"]
        return options

    def apply(self, data: EncodedBytes, draws: Draws) -> Pixels:
        convert = functools.partial(bit_depth.to_eight_bits, self)
        return self.upright(data, image_files.decode_image(data, self.max_pixels, convert))

    def upright(self, data: EncodedBytes, pixels: Pixels) -> Pixels:
        """The pixels, turned by the file's EXIF tag if that was asked for."""
        if self.exif == "ignore":
            return pixels
        tag = image_files.exif_orientation(data, self.max_pixels)
        return image_files.apply_orientation(pixels, tag)

    def jpeg_regions(
        self,
        files: Sequence[EncodedBytes],
        seek_tables: Sequence[EncodedBytes] | None,
        allocate: Callable[[int], Pixels],
    ) -> jpeg.JpegRegions:
        """A decoder of regions, for those of the files that are JPEGs which allow it."""
        allows = functools.partial(image_files.within_pixel_limit, max_pixels=self.max_pixels)
        return jpeg.JpegRegions(files, seek_tables, allocate, allows)


def seekable_fields(pipeline: Pipeline, start: int) -> list[str]:
    """The fields whose files may be decoded only in part, by the stages from `start` on.

    Those are the fields that go first to a plain `decode_image`, and then to another of ppa's ops.
    """
    uses = defaultdict[str, list[Stage]](list)
    for stage in pipeline.between(start):
        for field in pipeline.fields_of(stage):
            uses[field].append(stage)
    return [
        field
        for field, (first, *later) in sorted(uses.items())
        if isinstance(first, DecodeImage) and first.is_plain
        if later and not isinstance(later[0], Python)
    ]


class DecodeAsImageFolder(DecodeImage, in_specs=False):
    """`decode_image` that matches torchvision's `ImageFolder`: it clips 16-bit grey."""

    grey_range: GreyRange | None = EIGHT_BITS


def decode_window(regions: jpeg.JpegRegions, row: int, window: Any) -> int | None:
    """Decode what a kernel's window needs of a JPEG. None if the file must be decoded whole.

    Returns the address at which the image would begin, and gives the window the region's width.
    """
    top, left = int(window["first_row"]), int(window["first_column"])
    box = top, left, int(window["end_row"]), int(window["end_column"])
    if not (region := regions.decode(row, box)):
        return None
    window["full_width"] = width = region.pixels.shape[1]
    return int(region.pixels.ctypes.data - 3 * (region.top * width + region.left))
