"""A cursor that reads or skips the blocks of a JPEG's scan, and the file's seek table.

To decode from an MCU on, one needs the bit at which it starts, and each component's last DC
coefficient, since those are coded as differences. A cursor finds these by passing over Huffman
codes. A *seek table* lists them for every few MCUs, so that a cursor can jump most of the way.

A function here that returns False has found the scan damaged.
"""

from typing import Any

import numpy as np

from ppa.native import kernel, subroutine
from ppa.ops.kernels.jpeg_bits import (
    copy_until_ff,
    load_byte,
    peek,
    signed_value,
    store_byte,
    store_short,
    top_bits,
)
from ppa.ops.kernels.jpeg_header import END_OF_IMAGE, FIRST_RESTART, Bytes, Records
from ppa.ops.kernels.jpeg_huffman import (
    COEFFICIENTS,
    LOOKUP_BITS,
    add_pairs,
    build_table,
    long_step,
)
from ppa.ops.kernels.vectors import address_of

SEEK_POINT = np.dtype([("bit", "<u4"), ("dc", "<i2", 3)])
"""A seek table's entry. With n of them, there is one after every ⌈MCUs / (n + 1)⌉ MCUs."""
SPARE_BYTES = 4 * COEFFICIENTS + 64
"""The room after a scan. A block may run so far past its end before that is noticed."""

_LAST = COEFFICIENTS - 1
_ZIGZAG = sorted(
    range(64), key=lambda at: (at // 8 + at % 8, at // 8 if (at // 8 + at) % 2 else at % 8)
)
NATURAL_ORDER = np.array(_ZIGZAG + [_LAST] * (COEFFICIENTS + 16), np.uint8)
"""Where each coefficient lies in its block. As in libjpeg, any past the end are the last."""

CURSOR = np.dtype(
    [
        *((name, np.int64) for name in ("stream", "bits")),  # the scan's address and length
        *((name, np.int64) for name in ("mcu", "bit", "next_restart")),
        ("dc", np.int64, 3),
    ]
)


@subroutine
def _unstuff(data: Bytes, header: Any, stream: int, restarts: Records) -> int:
    """Copy the scan without its markers and the zero after each 0xFF. Returns its bytes, or −1.

    `restarts` gets the byte at which each interval starts. Any marker that is out of place, even
    below a region, could change what a whole decode does.
    """
    source, end = address_of(data) + header.scan_at, address_of(data) + len(data)
    size, found, expected = 0, 0, (header.mcus - 1) // header.interval
    while expected < len(restarts):
        plain = copy_until_ff(stream + size, source, end)
        source, size = source + plain + 2, size + plain
        if source > end:
            break
        marker = load_byte(source - 1)
        if marker == 0:
            store_byte(stream + size, 0xFF)
            size += 1
        elif found == expected:
            return size if marker == END_OF_IMAGE else -1
        elif marker == FIRST_RESTART + (found & 7):
            found += 1
            restarts[found] = size
        else:
            break
    return -1


@subroutine
def open_scan(
    data: Bytes, header: Any, stream: int, restarts: Records, tables: Records, cursor: Any
) -> bool:
    """Put the cursor at the first MCU. `stream` has room for the file and `SPARE_BYTES`."""
    cursor.stream, cursor.bits = stream, 8 * _unstuff(data, header, stream, restarts)
    cursor.mcu = cursor.bit = built = 0
    cursor.next_restart = header.interval
    for number in range(2 * header.components):
        component, is_ac = number >> 1, number & 1 == 1
        cursor.dc[component] = 0
        table = header.ac_table[component] if is_ac else header.dc_table[component]
        if not built >> table & 1:
            built |= 1 << table
            if not build_table(address_of(data) + header.table_at[table], is_ac, tables[table]):
                return False
            if is_ac:
                add_pairs(tables[table])
    return bool(cursor.bits > 0)


@subroutine
def begin_mcu(header: Any, restarts: Records, cursor: Any) -> bool:
    """Count an MCU as read. At a restart, pass the padding, and start the DC coefficients anew."""
    padding = 0
    if cursor.mcu == cursor.next_restart:
        padding = 8 * restarts[cursor.mcu // header.interval] - cursor.bit
        cursor.bit += padding
        cursor.next_restart += header.interval
        cursor.dc[0] = cursor.dc[1] = cursor.dc[2] = 0
    cursor.mcu += 1
    return 0 <= padding < 8


@subroutine
def is_within_interval(header: Any, restarts: Records, cursor: Any) -> bool:
    """Whether the cursor has not run past a restart marker, as `begin_mcu` would find later."""
    if cursor.next_restart >= header.mcus:
        return True
    return bool(cursor.bit <= 8 * restarts[cursor.next_restart // header.interval])


@subroutine
def read_block(header: Any, tables: Records, cursor: Any, component: int, block: Any) -> bool:
    """Pass one block. Given the address of 64 int16 zeros, write its coefficients there.

    With an address of 0 it only skips. `jpeg_huffman` says what the bits of a step mean.
    """
    stream, bit, table = cursor.stream, cursor.bit, tables[np.uint64(header.dc_table[component])]
    word = peek(stream, bit)
    step = int(table.steps[np.uint64(top_bits(word, LOOKUP_BITS))]) or long_step(table, word)
    if not step:
        return False
    cursor.dc[component] += signed_value(top_bits(word, step), step >> 16)
    if block:
        store_short(block, cursor.dc[component])

    table, first, last = tables[np.uint64(header.ac_table[component])], 0, 0
    steps, bit = table.pairs, bit + (step & 0xFF)
    upcoming = int(steps[np.uint64(top_bits(word << (step & 63), LOOKUP_BITS))])
    next_word = peek(stream, bit)
    while last < _LAST:
        word, step = next_word, upcoming or long_step(table, next_word)
        if not step:
            return False
        # Each look-up waits for the one before, so it comes first, and from the word at hand.
        upcoming = int(steps[np.uint64(top_bits(word << (step & 63), LOOKUP_BITS))])
        bit += step & 0xFF
        next_word = peek(stream, bit)
        first, last = last + 1 + (step >> 20 & 15), last + (step >> 8 & 0xFF)
        if block:
            store_short(block + 2 * NATURAL_ORDER[np.uint64(first)], step >> 24)
            value = signed_value(top_bits(word, step), step >> 16 & 15)
            store_short(block + 2 * NATURAL_ORDER[np.uint64(last)], value)
    if (first >= _LAST) & (step >> 24 != 0):  # the pair's second code belongs to the next block
        bit += (table.steps[np.uint64(top_bits(word, LOOKUP_BITS))] & 0xFF) - (step & 0xFF)
        if block:
            store_short(block + 2 * _LAST, step >> 24)
    cursor.bit = bit
    return bool(bit <= cursor.bits)


@subroutine
def skip_to(header: Any, restarts: Records, tables: Records, cursor: Any, mcu: int) -> bool:
    """Pass over all the MCUs before `mcu`."""
    fine = True
    while fine and cursor.mcu < mcu:
        fine = begin_mcu(header, restarts, cursor)
        for number in range(header.components - header.blocks, header.components):
            fine = fine and read_block(header, tables, cursor, max(number, 0), np.int64(0))
    return fine


@subroutine
def _spacing(mcus: int, points: int) -> int:
    return (mcus + points) // (points + 1)


@subroutine
def jump_towards(header: Any, cursor: Any, points: Records, mcu: int) -> None:
    """Move to a seek table's last point that is not after `mcu`, if that lies ahead."""
    spacing = _spacing(header.mcus, len(points))
    number = min(mcu // spacing, len(points))
    if number * spacing > cursor.mcu and points[number - 1].bit <= cursor.bits:
        cursor.mcu, cursor.bit = number * spacing, points[number - 1].bit
        cursor.next_restart = cursor.mcu + -cursor.mcu % header.interval
        for component in range(3):
            cursor.dc[component] = points[number - 1].dc[component]


@kernel
def fill_seek_table(
    data: Bytes,
    headers: Records,
    work: Bytes,
    restarts: Records,
    tables: Records,
    cursors: Records,
    points: Records,
) -> bool:
    """Pass over a scan, and note the cursor's state in `points`."""
    header, cursor = headers[0], cursors[0]
    fine = open_scan(data, header, address_of(work), restarts, tables, cursor)
    for number in range(len(points)):
        mcu = min((number + 1) * _spacing(header.mcus, len(points)), header.mcus)
        fine = fine and skip_to(header, restarts, tables, cursor, mcu)
        points[number].bit = cursor.bit
        for component in range(header.components):
            # Only the low 16 bits of a DC coefficient reach a block, here as in libjpeg.
            points[number].dc[component] = cursor.dc[component]
    return fine
