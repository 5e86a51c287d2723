"""The types of the options that several image ops share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ppa.ops.kernels.windows import MAX_PIXELS
from ppa.pipeline.definitions import Positive, ascending, number_between

MAX_SIDE = 16_384


def twice(value: object) -> object:
    """A validator that makes a pair of a single number."""
    return (value, value) if isinstance(value, int | float) else value


def either_way(value: object) -> object:
    """A validator that makes the range from −x to x of a single number x."""
    return (-value, value) if type(value) is int or type(value) is float else value


def listed(value: object) -> object:
    """A validator that makes a list of a single number."""
    return (value,) if isinstance(value, int | float) else value


def _within_area(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError("too many pixels")
    return size


Side = Annotated[int, number_between(1, MAX_SIDE)]
SIZE_IN_WORDS = (
    f"a whole number or [height, width], with sides from 1 to {MAX_SIDE} "
    f"and an area of at most {MAX_PIXELS:,} pixels"
)
Sides = Annotated[tuple[Side, Side], AfterValidator(_within_area)]
Size = Annotated[Sides, BeforeValidator(twice), Field(description=SIZE_IN_WORDS)]
Range = Annotated[
    tuple[Positive, Positive],
    AfterValidator(ascending),
    Field(description="[lowest, highest], both above zero"),
]
Flag = Annotated[bool, Field(strict=True, description="true or false")]
Level = Annotated[int, number_between(0, 255)]
Fill = Annotated[
    Level | tuple[Level, Level, Level],
    Field(description="a level from 0 to 255, or [red, green, blue]"),
]


def fill_levels(fill: int | tuple[int, int, int], channels: int | None) -> tuple[int, int, int]:
    """A `Fill` as three levels. In a grey image, a colour becomes its luma."""
    if not isinstance(fill, int) and channels == 1:
        fill = round(0.299 * fill[0] + 0.587 * fill[1] + 0.114 * fill[2])
    return (fill, fill, fill) if isinstance(fill, int) else fill


def uniform_in(ends: tuple[float, float], draw: Any) -> float:
    """The number that a draw in [0, 1) picks from a range."""
    return float(ends[0] + (ends[1] - ends[0]) * draw)
