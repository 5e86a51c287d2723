"""The last stages of an image, which run as one pass and write straight into the batch."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.engine.draws import Drawn
from ppa.engine.inplace import read_and_paint
from ppa.engine.steps import Spent, Step
from ppa.errors import BadValueError
from ppa.ops import fused, jpeg
from ppa.ops.fused import ImageFormat
from ppa.ops.kernels.paint import paint
from ppa.ops.kernels.rows import Canvas
from ppa.ops.kernels.windows import Table
from ppa.shards.packed import Packed
from ppa.shards.store import Allocate, Unread
from ppa.sources.catalog import Positions
from ppa.spec.fields import FieldType
from ppa.spec.image import CenterCrop, Normalize

Column = Packed | Sequence[Any]


class Tail:
    """It takes its steps off the end of `steps`."""

    def __init__(self, steps: list[Step], field: str, output: FieldType) -> None:
        self.steps: list[Step] = []

        def take(suits: Any) -> bool:
            last = steps[-1] if steps else None
            if last and last.field == field and last.takes.form != "any" and suits(last.stage):
                self.steps.insert(0, steps.pop())
                return True
            return False

        while take(fused.fusable):
            pass
        take(fused.can_lead)
        given = self.steps[0].takes if self.steps else output
        self._stages, self.channels = [step.stage for step in self.steps], output.channels or 0
        self._size = [length or 0 for length in output.size]
        self._from_pixels = given.form == "pixels"
        self.decodes = self.channels == 3 and take(fused.decodes_plainly)
        self.normalize = next((it for it in self._stages if isinstance(it, Normalize)), None)
        self.write_as(fused.PIXELS if output.form == "pixels" else fused.TENSORS)

    @property
    def resizes(self) -> bool:
        return self._pass.resizes

    def can_write(self, format_: ImageFormat) -> bool:
        """A crop pads a tensor with zeros, for which there is no 8-bit level."""
        if self.normalize is None:
            return False
        later = self._stages[self._stages.index(self.normalize) :]
        return format_.dtype != "uint8" or not any(isinstance(it, CenterCrop) for it in later)

    def write_as(self, format_: ImageFormat) -> None:
        self.format, self.shape = format_, format_.shape(self.channels, *self._size)
        self._pass = fused.Pass(self._stages, self.channels, format_, self._from_pixels)

    def unfused(self) -> list[Step]:
        """What makes the same of one image, given that `formatted` follows."""
        skipped = self.normalize if self.format.dtype == "uint8" else None
        return [step for step in self.steps if step.stage is not skipped]

    def formatted(self, image: NDArray[Any]) -> NDArray[Any]:
        if (image.dtype == np.uint8) == self.format.channels_last:
            return image
        return image.transpose((1, 2, 0) if self.format.channels_last else (2, 0, 1))

    def write(
        self, column: Column | Unread, drawn: Drawn, spent: Spent, out: NDArray[Any],
        slots: Positions, allocate: Allocate,
    ) -> bool:  # fmt: skip
        """False if some image needs padding or is at fault, which the separate ops deal with."""
        started, apart = time.thread_time_ns(), Spent()
        own = [drawn.tables[stage.name] for stage in self._stages]
        draws = np.concatenate(own, axis=1) if own else np.empty((len(slots), 0))
        canvas = self._pass.canvas(out)
        if isinstance(column, Unread):
            written = self._from_shards(column, canvas, draws, slots, allocate, apart)
        elif self.decodes:
            written = self._from_encoded(column, canvas, draws, slots, allocate, apart)
        else:
            written = self._from_memory(column, canvas, draws, slots)
        painting = time.thread_time_ns() - started - apart.total()
        spent.update(apart, **{"augment" if draws.size else "transform": painting})
        return written

    def _from_memory(self, column: Column, canvas: Canvas, draws: Table, slots: Positions) -> bool:
        if isinstance(column, Packed):
            addresses, shapes = column.addresses, column.layout.shapes
        else:
            addresses = np.array([value.ctypes.data for value in column], np.int64)
            shapes = np.array([value.shape for value in column], np.int64)
        if (placed := self._pass.place(canvas, shapes, draws)) is None:
            return False
        paint(canvas, self._pass.brush(canvas, placed), placed, addresses, slots)
        return True

    def _from_shards(
        self, column: Unread, canvas: Canvas, draws: Table, slots: Positions, allocate: Allocate,
        spent: Spent,
    ) -> bool:  # fmt: skip
        if (placed := self._pass.place(canvas, column.layout.shapes, draws)) is None:
            return False
        brush, clock = self._pass.brush(canvas, placed), np.zeros(3, np.int64)
        arguments = allocate(int(column.extents[:, 2].max())), canvas, brush, placed, slots, clock
        written = column.files.visit(read_and_paint, column.extents, *arguments)
        spent["storage"] += int(clock[2])
        return written

    def _from_encoded(
        self, column: Column, canvas: Canvas, draws: Table, slots: Positions, allocate: Allocate,
        spent: Spent,
    ) -> bool:  # fmt: skip
        """Each image is painted before the next is decoded, so that only one is in memory."""
        started = time.thread_time_ns()
        files = [column[row] for row in range(len(slots))]
        frames = {
            row: frame
            for row, data in enumerate(files)
            if (frame := fused.frame_within_limit(self.steps[0].stage, data))
        }
        sizes = np.array([frame[:2] for frame in frames.values()], np.int64).reshape(-1, 2)
        if (placed := self._pass.place(canvas, sizes, draws[list(frames)])) is None:
            return False
        others = [row for row in range(len(files)) if row not in frames]
        if frames:
            brush = self._pass.brush(canvas, placed)
            buffer = allocate(max(3 * frame.height * frame.width for frame in frames.values()))
        for number, (row, frame) in enumerate(frames.items()):
            decoded = jpeg.decode_rows(files[row], frame, int(placed[number]["end_row"]), buffer)
            spent["decode"] += time.thread_time_ns() - started
            if decoded:
                window, slot = placed[number : number + 1], slots[row : row + 1]
                paint(canvas, brush, window, np.array([buffer.ctypes.data]), slot)
            else:
                others.append(row)
            started = time.thread_time_ns()
        return all(
            self._from_file(files[row], canvas, draws[row : row + 1], slots[row : row + 1], spent)
            for row in others
        )

    def _from_file(
        self, data: jpeg.Encoded, canvas: Canvas, draws: Table, slots: Positions, spent: Spent
    ) -> bool:
        """One image, decoded whole."""
        step, started = self.steps[0], time.thread_time_ns()
        try:
            image = step({step.field: data}, draws[0, :0])[0][step.field]
        except BadValueError:
            return False
        spent["decode"] += time.thread_time_ns() - started
        return self._from_memory([image], canvas, draws, slots)
