"""The image ops at a pipeline's end, run as one kernel that writes straight into the batch."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ppa.engine.draws import SampleDraws
from ppa.engine.steps import CpuTimes, FusibleStep
from ppa.errors import BadValueError
from ppa.native import kernel, subroutine
from ppa.ops.image_decoding import DecodeImage, decode_window
from ppa.ops.image_kernel import DrawTables, ImageFormat, ImageKernel
from ppa.ops.kernels.vectors import address_of, fence
from ppa.ops.kernels.windows import WindowTable
from ppa.ops.kernels.write import BatchWriter, needed_bytes, write_batch, write_image
from ppa.ops.normalize import Normalize
from ppa.pipeline.definitions import WorkKind
from ppa.pipeline.fields import Image, Raster
from ppa.sources.catalog import Positions
from ppa.storage.local_ranges import Extents, read_range
from ppa.store.packed import Int64Array, PackedValues
from ppa.store.store import Allocator, UnreadValues
from ppa.store.values import ByteArray

Column = PackedValues | Sequence[Any]
"""One field's values for several samples."""
_THREAD_CLOCK = time.CLOCK_THREAD_CPUTIME_ID
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


@dataclass(frozen=True)
class BatchSlots:
    """The places in one field of a batch that some images are written to."""

    array: NDArray[Any]
    slots: Positions
    scratch: Allocator
    """Gives memory for an image on its way there."""

    def only(self, row: int) -> "BatchSlots":
        return replace(self, slots=self.slots[row : row + 1])


@dataclass(frozen=True)
class FusedImageOps:
    """The last ops on an image field, run as one kernel that writes straight into the batch.

    Each image goes through all of them in one native call, while it is in the core's cache.
    With no ops at all, the kernel only copies.
    """

    steps: tuple[FusibleStep, ...]
    """The first may be a decoder, which then decodes only the region that is needed."""
    output: Raster
    format: ImageFormat

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image in the batch."""
        height, width = self.output.size
        return self.format.shape(self.output.channels or 0, height or 0, width or 0)

    @functools.cached_property
    def decoder(self) -> DecodeImage | None:
        first = self.steps[0].stage if self.steps else None
        return first if isinstance(first, DecodeImage) else None

    @functools.cached_property
    def normalize(self) -> Normalize | None:
        return next((it.stage for it in self.steps if isinstance(it.stage, Normalize)), None)

    @functools.cached_property
    def kernel(self) -> ImageKernel:
        from_pixels = isinstance(self.output, Image) or self.normalize is not None
        ops = [step.stage for step in self.steps if step.stage is not self.decoder]
        return ImageKernel(ops, self.format, from_pixels)

    @functools.cached_property
    def _stage_names(self) -> list[str]:
        return [stage.name for step in self.steps for stage in step.stages()]

    @functools.cached_property
    def _work(self) -> WorkKind:
        return "augment" if any(it.stage.declared_random for it in self.steps) else "transform"

    @property
    def separate_steps(self) -> tuple[FusibleStep, ...]:
        """The steps that make the same of one image, once `in_layout` has followed."""
        skipped = self.normalize if self.format.dtype == "uint8" else None
        return tuple(step for step in self.steps if step.stage is not skipped)

    def in_layout(self, image: NDArray[Any]) -> NDArray[Any]:
        """An image from `separate_steps`, with its channels where the batch has them."""
        if (image.dtype == np.uint8) == self.format.channels_last:
            return image
        return image.transpose((1, 2, 0) if self.format.channels_last else (2, 0, 1))

    def write(
        self, column: Column | UnreadValues, draws: SampleDraws, to: BatchSlots, spent: CpuTimes
    ) -> bool:
        """Write a chunk's images into the batch, and add the CPU time to `spent`.

        False if some image needs padding or is at fault, which `separate_steps` deal with.
        """
        started, apart = time.thread_time_ns(), CpuTimes()
        try:
            if isinstance(column, UnreadValues):
                written = self._write_from_shards(column, draws.tables, to, apart)
            elif self.decoder:
                written = self._write_from_files(column, draws.tables, to, apart)
            else:
                written = self._write_from_memory(column, draws.tables, to)
        except BadValueError:
            written = False
        if written:
            self.kernel.finish(to.array, to.slots, draws.tables)
        spent.update(apart, **{self._work: time.thread_time_ns() - started - apart.total()})
        return written

    def _write_from_memory(self, column: Column, draws: DrawTables, to: BatchSlots) -> bool:
        if isinstance(column, PackedValues):
            addresses, shapes = column.addresses, column.layout.shapes
        else:
            addresses = np.array([value.ctypes.data for value in column], np.int64)
            shapes = np.array([value.shape for value in column], np.int64)
        if (prepared := self.kernel.prepare(shapes, draws)) is None:
            return False
        writer = self.kernel.writer(prepared, to.array, to.scratch)
        write_batch(writer, prepared.windows, addresses, to.slots)
        return True

    def _write_from_shards(
        self, column: UnreadValues, draws: DrawTables, to: BatchSlots, spent: CpuTimes
    ) -> bool:
        """The kernel itself reads each image's rows, just before it needs them."""
        if (prepared := self.kernel.prepare(column.layout.shapes, draws)) is None:
            return False
        buffer, clock = to.scratch(int(column.extents[:, 2].max())), np.zeros(3, np.int64)
        writer = self.kernel.writer(prepared, to.array, to.scratch)
        arguments = buffer, writer, prepared.windows, to.slots, clock
        written = column.files.visit(_read_and_write, column.extents, *arguments)
        spent["storage"] += int(clock[2])
        return written

    def _draws_of(self, draws: DrawTables, rows: list[int]) -> DrawTables:
        return {name: draws[name][rows] for name in self._stage_names}

    def _write_from_files(
        self, column: Column, draws: DrawTables, to: BatchSlots, spent: CpuTimes
    ) -> bool:
        """Each image is written before the next is decoded, so that only one is in memory."""
        assert self.decoder is not None
        files = [column[row] for row in range(len(to.slots))]
        regions = self.decoder.jpeg_regions(files, getattr(column, "seek_tables", None), to.scratch)
        others = [row for row in range(len(files)) if row not in regions.sizes]
        if jpegs := list(regions.sizes):
            shapes = np.array([(*size, 3) for size in regions.sizes.values()], np.int64)
            own = self._draws_of(draws, jpegs) if others else draws
            if (prepared := self.kernel.prepare(shapes, own)) is None:
                return False
            windows, writer = prepared.windows, self.kernel.writer(prepared, to.array, to.scratch)
        for number, row in enumerate(jpegs):
            started = time.thread_time_ns()
            address = decode_window(regions, row, windows[number])
            spent["decode"] += time.thread_time_ns() - started
            if address is None:
                others.append(row)
            else:
                window, slot = windows[number : number + 1], to.slots[row : row + 1]
                write_batch(writer, window, np.array([address]), slot)
        for row in others:  # decoded whole
            started = time.thread_time_ns()
            image = self.decoder.apply(files[row], np.empty(0))
            spent["decode"] += time.thread_time_ns() - started
            if not self._write_from_memory([image], self._draws_of(draws, [row]), to.only(row)):
                return False
            del image
        return True


@subroutine
def _thread_time_ns(clock: Int64Array) -> int:
    _clock_gettime(_THREAD_CLOCK, address_of(clock))
    return int(clock[0] * 1_000_000_000 + clock[1])


@kernel
def _read_and_write(
    handles: Int64Array,
    extents: Extents,
    buffer: ByteArray,
    writer: BatchWriter,
    windows: WindowTable,
    slots: Int64Array,
    clock: Int64Array,
) -> bool:
    """Take images from a shard to the batch in native code. False if a read came short.

    Only the rows that a window needs are read, and they are still in the core's own cache when
    they are written. `clock` has three numbers, and the last gains the reads' time.
    """
    address = address_of(buffer)
    for number in range(len(windows)):
        start, end = needed_bytes(writer, windows[number])
        file, offset, length = extents[number]
        started = _thread_time_ns(clock)
        if end > length or not read_range(handles, file, offset + start, end - start, address):
            return False
        clock[2] += _thread_time_ns(clock) - started
        write_image(writer, windows[number], address - start, slots[number])
    fence()
    return True
