"""The native pass that runs built-in image ops: one op alone, or several fused.

A pass has up to four parts. Any split of a list of ops into passes gives the same bits.

1. The *window*: a resize, then any crops and flips. Only the pixels that are wanted are made.
2. The *program*: every later op on 8-bit pixels, as calls of pixel kernels.
3. The write, which normalises the pixels and converts them to the batch's format.
4. Ops that change a part of the result in place, as erasing does.
"""

import contextlib
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError
from ppa.native import FunctionPointer
from ppa.ops.image_program import ImageProgram
from ppa.ops.kernels import rows, windows
from ppa.ops.kernels.calls import SLACK
from ppa.ops.kernels.windows import FloatTable, Integers, WindowTable
from ppa.ops.kernels.write import BatchWriter, write_batch
from ppa.pipeline.definitions import Stage
from ppa.pipeline.kinds import Choice, Draws, Map

DrawTables = Mapping[str, FloatTable]
"""By stage name, a row of draws for each image."""
Empty = Callable[[tuple[int, ...], str], NDArray[Any]]
"""Gives an array of a shape and a dtype."""
_NO_PROGRAM = np.zeros(1)


class ImageFormat(NamedTuple):
    """The dtype and layout of the images in a batch. As uint8, they are not normalised."""

    dtype: str = "float32"
    channels_last: bool = False

    def shape(self, channels: int, height: int, width: int) -> tuple[int, int, int]:
        return (height, width, channels) if self.channels_last else (channels, height, width)


TENSORS, PIXELS = ImageFormat(), ImageFormat("uint8", channels_last=True)


class Resampler(NamedTuple):
    """A kernel that resizes, with its filter's radius and its own last parameters."""

    kernel: FunctionPointer
    radius: int
    options: tuple[float, ...]
    takes_writer: bool = False


class FusibleOp(Map):
    """An op that `ImageKernel` can run in one pass with its neighbours."""

    @property
    def resampler(self) -> Resampler | None:
        """How it resizes, if it does. Only a window's first op may."""
        return None

    def window_row(self) -> tuple[float, ...]:
        """Its row in the table of `kernels/windows.py`. Empty if it can't be part of a window."""
        return ()

    def window_draws(self, shapes: Integers, draws: FloatTable) -> FloatTable:
        """The numbers that its row takes for images of these shapes, given its draws for them."""
        return draws


class PixelOp(FusibleOp):
    """An op on 8-bit pixels, which pixel kernels carry out."""

    @abstractmethod
    def add_calls(self, program: ImageProgram, draws: Any) -> None:
        """Add the calls that apply it to the program's current image. `draws` may be a list."""

    def apply(self, image: NDArray[Any], draws: Draws) -> Any:
        return _kernel_for(self).apply(image, {self.name: np.array([draws], np.float64)})


class NormalizingOp(FusibleOp):
    """An op that makes floats of pixels, as the image is written."""

    @abstractmethod
    def scale_and_bias(self, channels: int) -> NDArray[np.float32]:
        """What each channel is multiplied by, and what is then added."""


class InPlaceOp(FusibleOp):
    """An op on floats that can change an image where it lies in the batch."""

    @abstractmethod
    def apply_in_place(self, image: NDArray[Any], draws: Draws) -> None:
        """Change `image`, whose first axis is its channels."""

    def apply(self, image: NDArray[Any], draws: Draws) -> Any:
        self.apply_in_place(image := image.copy(), draws)
        return image


@functools.lru_cache(256)
def table_row(op: FusibleOp) -> FloatTable:
    """The op's `window_row`, at its full length."""
    row = np.array(op.window_row(), np.float64)
    return np.pad(row, (0, windows.OP_ROW_LENGTH - len(row)))


def window_ops(ops: Sequence[Stage]) -> list[FusibleOp]:
    """The first ops that a window can do. Normalising may stand among them."""
    found: list[FusibleOp] = []
    for op in itertools.filterfalse(lambda op: isinstance(op, NormalizingOp), ops):
        if not isinstance(op, FusibleOp) or not op.window_row() or (found and op.resampler):
            break
        found.append(op)
    return found


class _ProgramPart(NamedTuple):
    """An op of a program, or a choice with the parts of each of its branches."""

    stage: Any
    branches: list[list["_ProgramPart"]]

    @classmethod
    def of(cls, stage: Stage) -> "_ProgramPart":
        branches = stage.branches("") if isinstance(stage, Choice) else ()
        return cls(stage, [[cls.of(inner) for inner in branch] for branch in branches])

    def stages(self) -> list[Stage]:
        return [
            self.stage,
            *(it for branch in self.branches for part in branch for it in part.stages()),
        ]


def _add_calls(
    parts: list[_ProgramPart], program: ImageProgram, draws: Mapping[str, Any], row: int
) -> None:
    for stage, branches in parts:
        if branches:
            _add_calls(branches[stage.choose(draws[stage.name][row])], program, draws, row)
        else:
            stage.add_calls(program, draws[stage.name][row])


class PreparedImages(NamedTuple):
    """The windows and programs of some images, and the memory that running them needs."""

    windows: WindowTable
    programs: FloatTable
    image_bytes: int
    work_bytes: int
    shape: tuple[int, int, int]
    """The channels, height and width of the last one's result."""


class ImageKernel:
    """Runs a list of image ops as one native pass per image.

    `from_pixels` is False for images that are tensors already.
    """

    def __init__(self, ops: Sequence[Stage], output: ImageFormat, from_pixels: bool = True) -> None:
        self.output, self.from_pixels = output, from_pixels
        self._window = window_ops(ops)
        table = [table_row(op) for op in self._window]
        self._table = np.array(table, np.float64).reshape(-1, windows.OP_ROW_LENGTH)
        self._resampler = self._window[0].resampler if self._window else None
        on_pixels = [op for op in ops if not isinstance(op, NormalizingOp | InPlaceOp)]
        self._parts = [_ProgramPart.of(op) for op in on_pixels[len(self._window) :]]
        scaling = next((n for n, op in enumerate(ops) if isinstance(op, NormalizingOp)), len(ops))
        # Padding floats adds values that no pixel has.
        self._takes_any = from_pixels and not window_ops(ops[scaling:])
        self._window_parts = [_ProgramPart.of(op) for op in self._window]
        self._program_stages = [stage for part in self._parts for stage in part.stages()]
        self.pixel_stages = [*self._window, *self._program_stages]
        self._in_place = [op for op in ops if isinstance(op, InPlaceOp)]
        scalings = [op for op in ops if isinstance(op, NormalizingOp) and output.dtype != "uint8"]
        self._parameters = self._fixed_parameters(scalings[0] if scalings else None)
        self._has_loaded = False
        self.only_copies = not (self._resampler or self._parts)

    def _fixed_parameters(self, scaling: NormalizingOp | None) -> FloatTable:
        """Those of `BatchWriter` that are the same for every image."""
        table, options = np.zeros((2, 14)), self._resampler.options if self._resampler else ()
        table[0, 6 : 6 + len(options)] = options
        table[1, 4:10] = (
            np.dtype(self.output.dtype).itemsize,
            0,
            not self.output.channels_last,
            1,
            1,
            1,
        )
        if scaling:
            table[1, 7:13] = scaling.scale_and_bias(3).reshape(-1)
        return table

    def prepare(self, shapes: Integers, draws: DrawTables) -> PreparedImages | None:
        """Work out what is done to images of these shapes.

        Where a window would pad one or resize it too far, its program does all the ops. If that
        is of floats, it gives None, and the separate ops deal with it.
        """
        own = [op.window_draws(shapes, draws[op.name]) for op in self._window]
        table = np.concatenate(own, axis=1) if own else np.empty((len(shapes), 0))
        # A copy is contiguous, so one compiled variant serves all.
        shapes = shapes[:, :3].copy() if self.from_pixels else shapes.take([1, 2, 0], axis=1)
        found, radius = (
            np.empty(len(shapes), windows.WINDOW),
            self._resampler.radius if self._resampler else 0,
        )
        fits, image_bytes, work_bytes = windows.find_windows(
            self._table, radius, shapes, table, found
        )
        if not (fits or self._takes_any):
            return None
        if fits and not self._parts:
            shape = found[["channels", "out_height", "out_width"]][-1].item()
            image_bytes = image_bytes if self._resampler else 0  # a plain copy needs no scratch
            return PreparedImages(found, _NO_PROGRAM, image_bytes, work_bytes, shape)
        starts: Any = found[["out_height", "out_width", "channels"]].tolist()
        self._load_kernels(starts[0])
        program, places = ImageProgram(), []
        stages = self._program_stages if fits else self.pixel_stages
        lists = {stage.name: draws[stage.name].tolist() for stage in stages}
        for row, start in enumerate(starts):
            places.append(program.begin(*start))
            if not fits and found["program"][row] == windows.NO_WINDOW:
                _add_calls(self._window_parts, program, lists, row)
            _add_calls(self._parts, program, lists, row)
            program.end()
        found["program"] = places
        image_bytes, work_bytes = (
            max(image_bytes, program.image_bytes),
            max(work_bytes, program.work_bytes),
        )
        numbers = np.array(program.numbers, np.float64)
        return PreparedImages(
            found, numbers, image_bytes, work_bytes, (program.channels, *program.size)
        )

    def _load_kernels(self, shape: tuple[int, int, int]) -> None:
        """At the first use, write programs for many draws, so that no later image compiles any."""
        if self._has_loaded:
            return
        rng, program, tries = np.random.default_rng(0), ImageProgram(), 200
        draws = {it.name: rng.random((tries, it.draws)).tolist() for it in self._program_stages}
        for row in range(tries):
            program.begin(*shape)
            with contextlib.suppress(BadValueError):
                _add_calls(self._parts, program, draws, row)
        self._has_loaded = True

    def writer(
        self, prepared: PreparedImages, out: NDArray[Any], allocate: Callable[[int], Any]
    ) -> BatchWriter:
        """What native code needs to write into `out`, a batch in this format.

        Each plane of an image is C-contiguous, or with its channels last, the whole image.
        """
        address, (channels, _, width) = out.ctypes.data, prepared.shape
        parameters = self._parameters.copy()
        # A batch outgrows the caches, and a single image does not.
        parameters[1, 5] = len(out) > 1 and address % 64 == 0 and width % 16 == 0
        parameters[1, 13] = out.strides[1]
        write = rows.copy_pixels if self.output == PIXELS else rows.convert_pixels
        image_bytes = (prepared.image_bytes + SLACK + 63) & -64
        work_bytes = max(prepared.work_bytes, 4096 + width * channels)
        return BatchWriter(
            address,
            out.strides[0],
            self.from_pixels,
            bool(self._resampler and self._resampler.takes_writer),
            self._resampler.kernel.address if self._resampler else 0,
            0 if prepared.programs is _NO_PROGRAM else rows.copy_pixels.address,
            (write if self.from_pixels else rows.copy_floats).address,
            parameters,
            prepared.programs,
            image_bytes,
            allocate(64 + 2 * image_bytes + work_bytes + SLACK),
        )

    def finish(self, out: NDArray[Any], slots: Integers, draws: DrawTables) -> None:
        """Run the ops that work in place, on images that have been written."""
        for op in self._in_place:
            planes = out.transpose(0, 3, 1, 2) if self.output.channels_last else out
            for slot, own in zip(slots.tolist(), draws[op.name], strict=True):
                op.apply_in_place(planes[slot], own)

    def apply(
        self, image: NDArray[Any], draws: DrawTables, empty: Empty = np.empty
    ) -> NDArray[Any] | None:
        """The ops on one image, given one row of draws. None where `prepare` gives that."""
        if (prepared := self.prepare(np.array([image.shape]), draws)) is None:
            return None
        return self.apply_at(image.ctypes.data, prepared, draws, empty)

    def apply_at(
        self, address: int, prepared: PreparedImages, draws: DrawTables, empty: Empty = np.empty
    ) -> NDArray[Any]:
        """As `apply`, for an image that has been prepared, and that the caller keeps alive."""
        result = empty(self.output.shape(*prepared.shape), self.output.dtype)
        out, slots = result.reshape(1, *result.shape), np.zeros(1, np.int64)
        writer = self.writer(prepared, out, lambda size: np.empty(size, np.uint8))
        write_batch(writer, prepared.windows, np.array([address]), slots)
        self.finish(out, slots, draws)
        return result


@functools.lru_cache(256)
def _kernel_for(op: PixelOp) -> ImageKernel:
    return ImageKernel([op], PIXELS)
