"""The image ops. Their options and distributions are torchvision's."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ppa.errors import SpecError
from ppa.spec.fields import FieldType
from ppa.spec.registry import Stage, within

MAX_SIDE = 16_384
MAX_PIXELS = 150_000_000
"""In an image that a crop or a resize makes."""
CROP_ATTEMPTS = 10
EIGHT_BITS = (0.0, 255.0)


def _twice(value: object) -> object:
    return (value, value) if isinstance(value, int) else value


def _listed(value: object) -> object:
    return (value,) if isinstance(value, int | float) else value


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower end comes first")
    return pair


def _distinct(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] == pair[1]:
        raise ValueError("the ends must differ")
    return pair


def _within_area(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError("too many pixels")
    return size


Side = Annotated[int, within(1, MAX_SIDE)]
Positive = Annotated[float, within(0, closed=False)]
Strength = Annotated[float, within(0), Field(description="a number of 0 or more")]
_SIZE = (
    f"a whole number or [height, width], with sides from 1 to {MAX_SIDE} "
    f"and an area of at most {MAX_PIXELS:,} pixels"
)
Sides = Annotated[tuple[Side, Side], AfterValidator(_within_area)]
Size = Annotated[Sides, BeforeValidator(_twice), Field(description=_SIZE)]
Level = Annotated[float, Field(strict=True)]
GreyRange = Annotated[tuple[Level, Level], AfterValidator(_ascending), AfterValidator(_distinct)]
Range = Annotated[
    tuple[Positive, Positive],
    AfterValidator(_ascending),
    Field(description="[lowest, highest], both above zero"),
]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]


class DecodeImage(Stage):
    """Encoded bytes to RGB pixels: uint8, height × width × 3."""

    key = "decode_image"
    work = "decode"
    accepts = ("bytes",)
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
        return FieldType("pixels", (None, None, 3))

    def identity(self) -> dict[str, Any]:
        options = super().identity()
        if self.max_pixels == 150_000_000:  # which no store's fingerprint spells out
            del options["max_pixels"]
        return options


class DecodeAsImageFolder(DecodeImage, in_specs=False):
    """`decode_image` with just the pixels of torchvision's `ImageFolder`, which clips deep grey."""

    grey_range: GreyRange | None = EIGHT_BITS


class Resize(Stage):
    """Antialiased resizing."""

    key = "resize"
    accepts = ("pixels",)

    size: Side | Sides = Field(description=_SIZE)
    """One number sets the shorter side and keeps the proportions."""
    interpolation: Interpolation = "bilinear"

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        longer = int(self.size * max(height, width) / min(height, width))
        return (self.size, longer) if height <= width else (longer, self.size)

    def output(self, value: FieldType) -> FieldType:
        height, width = value.size
        if isinstance(self.size, tuple):
            return value.sized(*self.size)
        return value.sized(*self.size_for(height, width)) if height and width else value


class CenterCrop(Stage):
    """The middle of the image, padded with zeros if the image is smaller."""

    key = "center_crop"
    accepts = ("pixels", "tensor")

    size: Size

    def output(self, value: FieldType) -> FieldType:
        return value.sized(*self.size)


class RandomCrop(Stage):
    """A window at a uniformly random place."""

    key = "random_crop"
    work = "augment"
    accepts = ("pixels", "tensor")
    draws = 2

    size: Size
    padding: Annotated[int, within(0, MAX_SIDE)] = 0
    """Zeros added on every side first."""

    def output(self, value: FieldType) -> FieldType:
        for has, needs in zip(value.size, self.size, strict=True):
            if has and has + 2 * self.padding < needs:
                raise SpecError(
                    f"{self.name} takes {needs} pixels of a side that has only {has}. "
                    "Crop less, or make the image larger before it."
                )
        return value.sized(*self.size)


class RandomResizedCrop(Stage):
    """A window of random area and proportions, resized to `size`."""

    key = "random_resized_crop"
    work = "augment"
    accepts = ("pixels",)
    draws = 2 + 2 * CROP_ATTEMPTS

    size: Size
    scale: Range = (0.08, 1.0)
    """The window's share of the image's area."""
    ratio: Range = (3 / 4, 4 / 3)
    """The window's width ÷ height."""
    interpolation: Interpolation = "bilinear"

    def output(self, value: FieldType) -> FieldType:
        return value.sized(*self.size)


class RandomFlip(Stage):
    """Mirrors the image with probability `p`."""

    key = "random_flip"
    work = "augment"
    accepts = ("pixels", "tensor")
    draws = 1

    p: Annotated[float, within(0, 1)] = Field(0.5, description="a probability from 0 to 1")
    direction: Literal["horizontal", "vertical"] = "horizontal"


class Grayscale(Stage):
    """Luma by ITU-R 601, in one channel or repeated in three."""

    key = "grayscale"
    accepts = ("pixels",)

    channels: Literal[1, 3] = 1

    def output(self, value: FieldType) -> FieldType:
        return FieldType("pixels", (*value.size, self.channels))


class ColorJitter(Stage):
    """Random changes of brightness, contrast, saturation and hue, in a random order.

    Each factor is uniform in 1 ± its option, and the hue turns by up to ± `hue` of the circle.
    """

    key = "color_jitter"
    work = "augment"
    accepts = ("pixels",)
    draws = 8

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Annotated[float, within(0, 0.5)] = Field(0.0, description="a number from 0 to 0.5")


class Normalize(Stage):
    """(pixel ÷ 255 − mean) ÷ std, as float32 with the channels first."""

    key = "normalize"
    accepts = ("pixels",)

    mean: Annotated[tuple[Annotated[float, within(-1e6)], ...], BeforeValidator(_listed)] = Field(
        (0.0,), description="a number, or a list with one for each channel"
    )
    std: Annotated[tuple[Positive, ...], BeforeValidator(_listed)] = Field(
        (1.0,), description="a number above zero, or a list with one for each channel"
    )

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.mean or not self.std:
            raise ValueError("mean and std can't be empty lists")
        return self

    def output(self, value: FieldType) -> FieldType:
        for option, numbers in (("mean", self.mean), ("std", self.std)):
            if value.channels and len(numbers) not in (1, value.channels):
                raise SpecError(
                    f'{self.name}: "{option}" has {len(numbers)} numbers, but the image has '
                    f"{value.channels} channel(s) here. Give one for each channel."
                )
        return FieldType("tensor", (value.channels, *value.size))
