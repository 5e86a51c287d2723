"""From a shard to the batch in native code, one image at a time.

Only the rows that its window needs are read, and they are still in the core's own cache when
they are written.
"""

import time

from numba import types

from ppa.native import kernel, subroutine
from ppa.ops.kernels.rows import OutputBuffer
from ppa.ops.kernels.vectors import address_of, fence
from ppa.ops.kernels.windows import WindowTable
from ppa.ops.kernels.write import RowWriter, needed_bytes, write_image
from ppa.storage.local_ranges import Extents, read_range
from ppa.store.packed import Int64Array
from ppa.store.values import ByteArray

_THREAD_CLOCK = time.CLOCK_THREAD_CPUTIME_ID
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


@subroutine
def _thread_time_ns(clock: Int64Array) -> int:
    _clock_gettime(_THREAD_CLOCK, address_of(clock))
    return int(clock[0] * 1_000_000_000 + clock[1])


@kernel
def read_and_write(
    handles: Int64Array,
    extents: Extents,
    buffer: ByteArray,
    out: OutputBuffer,
    writer: RowWriter,
    windows: WindowTable,
    slots: Int64Array,
    clock: Int64Array,
) -> bool:
    """False if a read came short. `clock` has three numbers, and the last gains the reads' time."""
    address = address_of(buffer)
    for number in range(len(windows)):
        start, end = needed_bytes(out, writer, windows[number])
        file, offset, length = extents[number]
        started = _thread_time_ns(clock)
        if end > length or not read_range(handles, file, offset + start, end - start, address):
            return False
        clock[2] += _thread_time_ns(clock) - started
        write_image(out, writer, windows[number], address - start, slots[number])
    fence()
    return True
