"""The ops that rotate, shear and tilt images, as torchvision does with PIL images."""

import math
from abc import abstractmethod
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from ppa.errors import BadValueError
from ppa.ops.geometry import add_window
from ppa.ops.image_kernel import PixelOp
from ppa.ops.image_options import Fill, Flag, Range, either_way, fill_levels, uniform_in
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels import color, warp
from ppa.pipeline.definitions import Probability, ascending, number_between
from ppa.pipeline.fields import FieldType, Image, ImageWarp, ImageWindow, Raster
from ppa.pipeline.kinds import Draws, GeometricMap

WarpInterpolation = Literal["nearest", "bilinear", "bicubic"]
Matrix = tuple[float, ...]
Point = tuple[float, float]

_KERNELS = {
    "nearest": warp.warp_nearest,
    "bilinear": warp.warp_bilinear,
    "bicubic": warp.warp_bicubic,
}


def _both_axes(value: object) -> object:
    value = either_way(value)
    return (*value, 0, 0) if isinstance(value, list | tuple) and len(value) == 2 else value


def _each_ascending(ends: tuple[float, ...]) -> tuple[float, ...]:
    return (*ascending((ends[0], ends[1])), *ascending((ends[2], ends[3])))


_Number = Annotated[float, number_between(-1e6, 1e6)]
Degrees = Annotated[
    tuple[_Number, _Number],
    BeforeValidator(either_way),
    AfterValidator(ascending),
    Field(description="[lowest, highest], or a number for that many degrees either way"),
]
Shear = Annotated[
    tuple[_Number, _Number, _Number, _Number],
    BeforeValidator(_both_axes),
    AfterValidator(_each_ascending),
    Field(description="degrees: a number, [lowest, highest], or those for x and then for y"),
]
Centre = Annotated[tuple[_Number, _Number] | None, Field(description="[x, y], in pixels")]


class AffineParameters(NamedTuple):
    """A rotation, a shear and a change of scale about a centre, and then a shift."""

    degrees: float = 0.0
    """Clockwise."""
    shift: Point = (0, 0)
    scale: float = 1.0
    shear: Point = (0.0, 0.0)
    """In degrees, along x and along y."""

    def matrix(self, centre: Point) -> Matrix:
        """As an `ImageWarp` has it, from the output back to the image."""
        turn, shear_x, shear_y = map(math.radians, (self.degrees, *self.shear))
        cosine, sine = (it(turn - shear_y) / math.cos(shear_y) for it in (math.cos, math.sin))
        a = (math.cos(turn) - sine * math.tan(shear_x)) / self.scale
        b = (math.sin(turn) + cosine * math.tan(shear_x)) / self.scale
        d, e = -sine / self.scale, cosine / self.scale
        x, y = -centre[0] - self.shift[0], -centre[1] - self.shift[1]
        return a, b, a * x + b * y + centre[0], d, e, d * x + e * y + centre[1], 0.0, 0.0


def rotation(
    size: tuple[int, int], degrees: float, centre: Point | None = None, expand: bool = False
) -> ImageWarp:
    """A counter-clockwise rotation, as Pillow's. With `expand`, the output holds all the image."""
    (height, width), turn = size, math.radians(degrees % 360)
    cosine, sine = round(math.cos(turn), 15), round(math.sin(turn), 15)  # exact at right angles
    x, y = centre or (width / 2, height / 2)
    c, f = sine * y - cosine * x + x, -sine * x - cosine * y + y
    if expand and not centre and not cosine:
        rows, columns = width, height
    elif expand:
        corners = ((0, 0), (width, 0), (width, height), (0, height))
        xs = [cosine * x - sine * y + c for x, y in corners]
        ys = [sine * x + cosine * y + f for x, y in corners]
        rows, columns = (math.ceil(max(it)) - math.floor(min(it)) for it in (ys, xs))
    else:
        rows, columns = size
    x, y = (width - columns) / 2, (height - rows) / 2
    matrix = (
        cosine,
        -sine,
        cosine * x - sine * y + c,
        sine,
        cosine,
        sine * x + cosine * y + f,
        0.0,
        0.0,
    )
    return ImageWarp(size, (rows, columns), matrix)


def _in_fixed_point(matrix: Matrix) -> Matrix:
    """An affine matrix with the 16 fractional bits in which Pillow finds the nearest pixel."""
    rows = []
    for by_x, by_y, offset in (matrix[:3], matrix[3:6]):
        exact = by_x, by_y, offset + by_x * 0.5 + by_y * 0.5
        by_x, by_y, first = (math.floor(it * 65536 + 0.5) / 65536 for it in exact)
        rows += [by_x, by_y, first - by_x * 0.5 - by_y * 0.5]
    return (*rows, 0.0, 0.0)


def add_warp(program: ImageProgram, how: ImageWarp, interpolation: str, fill: Fill) -> None:
    """Add the calls that warp the program's image."""
    a, b, c, d, e, f, g, h = matrix = how.matrix
    if (a, b, d, e, g, h) == (1, 0, 0, 1, 0, 0) and c == int(c) and f == int(f):
        add_window(
            program,
            ImageWindow(how.image_size, (int(f), int(c)), how.output_size, how.output_size),
            fill,
        )
        return
    if interpolation == "nearest" and (b or d) and not (g or h):
        matrix = _in_fixed_point(matrix)
    if (work_bytes := warp.warp_work_bytes(*program.size, how.output_size[1])) >= 2**31:
        raise BadValueError(f"its {program.width}×{program.height} pixels are too many to warp")
    levels, is_grey = fill_levels(fill, program.channels), program.channels == 1
    if is_grey:
        program.reshape(*program.size, 3)
        program.call(color.repeat_channel)
    program.reshape(*how.output_size)
    program.reserve(work_bytes)
    program.call(_KERNELS[interpolation], *how.output_size, *levels, *matrix)
    if is_grey:
        program.reshape(*program.size, 1)
        program.call(color.to_grey, 1)


class _Warping(GeometricMap, PixelOp):
    """The base of the ops that warp an image at random."""

    work = "augment"
    accepts = (Image,)
    chooses = "warp"

    interpolation: WarpInterpolation = "nearest"
    fill: Fill = 0

    @abstractmethod
    def window(self, size: tuple[int, int], draws: Draws) -> ImageWarp: ...

    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        add_warp(program, self.window(program.size, draws), self.interpolation, self.fill)


class RandomRotation(_Warping):
    """Rotates an image counter-clockwise by a random angle."""

    key = "random_rotation"
    draws = 1

    degrees: Degrees
    expand: Flag = False
    """Makes the output large enough for all of the image."""
    center: Centre = None

    def output(self, value: Raster) -> FieldType:
        return value.with_size(None, None) if self.expand else value

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWarp:
        return rotation(size, uniform_in(self.degrees, draws[0]), self.center, self.expand)


class RandomAffine(_Warping):
    """Rotates (clockwise), shifts, scales and shears an image by random amounts."""

    key = "random_affine"
    draws = 6

    degrees: Degrees = (0.0, 0.0)
    translate: tuple[Probability, Probability] = Field(
        (0.0, 0.0), description="[x, y]: the largest shifts, as shares of the width and height"
    )
    scale: Range = (1.0, 1.0)
    shear: Shear = (0.0, 0.0, 0.0, 0.0)
    center: Centre = None

    def pick(self, size: tuple[int, int], draws: Draws) -> AffineParameters:
        """The amounts that these draws choose."""
        x = round((2 * draws[1] - 1) * self.translate[0] * size[1])
        y = round((2 * draws[2] - 1) * self.translate[1] * size[0])
        shear = uniform_in(self.shear[:2], draws[4]), uniform_in(self.shear[2:], draws[5])
        return AffineParameters(
            uniform_in(self.degrees, draws[0]), (x, y), uniform_in(self.scale, draws[3]), shear
        )

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWarp:
        centre = self.center or (size[1] / 2, size[0] / 2)
        return ImageWarp(size, size, self.pick(size, draws).matrix(centre))


class RandomPerspective(_Warping):
    """With probability `p`, moves each corner of an image inwards by a random distance."""

    key = "random_perspective"
    draws = 9

    distortion_scale: Probability = Field(0.5, description="a number from 0 to 1")
    """How far a corner may move, as a share of the way to the middle."""
    p: Probability = 0.5
    interpolation: WarpInterpolation = "bilinear"

    def corners(self, size: tuple[int, int], draws: Draws) -> list[list[int]]:
        """The x and y to which the corners move, clockwise from the top left."""
        places = []
        for number, is_far in enumerate((0, 0, 1, 0, 1, 1, 0, 1)):
            side = size[1 - number % 2]
            inwards = int(draws[1 + number] * (int(self.distortion_scale * (side // 2)) + 1))
            places.append(side - 1 - inwards if is_far else inwards)
        return [places[at : at + 2] for at in range(0, 8, 2)]

    def window(self, size: tuple[int, int], draws: Draws) -> ImageWarp:
        if draws[0] >= self.p:
            return ImageWarp(size, size, (1, 0, 0, 0, 1, 0, 0, 0))
        right, bottom = size[1] - 1, size[0] - 1
        origins, equations = ((0, 0), (right, 0), (right, bottom), (0, bottom)), []
        for (x, y), (from_x, from_y) in zip(self.corners(size, draws), origins, strict=True):
            equations.append((x, y, 1, 0, 0, 0, -from_x * x, -from_x * y))
            equations.append((0, 0, 0, x, y, 1, -from_y * x, -from_y * y))
        solved = np.linalg.lstsq(np.array(equations, float), np.ravel(origins), rcond=None)[0]
        return ImageWarp(size, size, tuple(solved.astype(np.float32).tolist()))  # as torchvision
