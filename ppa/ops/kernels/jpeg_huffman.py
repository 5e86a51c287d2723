"""Look-up tables for a JPEG's Huffman codes, which take up to two coefficients in one step.

Each code gives a run of zeros and the size of a value, whose bits follow it. A table gives a *step*
for the stream's next bits. A step of 0 means that the code is longer than the table, or is none.

| A step's bits | Hold |
|---|---|
| 0 to 7 | how many of the stream's bits it takes |
| 8 to 15 | how many coefficients it passes |
| 16 to 19 | the size of its last value, which is still to be read |
| 20 to 23 | in a pair, the zeros before the first value |
| 24 to 31 | in a pair, the first value, with its sign |
"""

from typing import Any

import numpy as np

from ppa.native import subroutine
from ppa.ops.kernels.jpeg_bits import load_byte, signed_value, top_bits

LOOKUP_BITS = 10
ENTRIES = 1 << LOOKUP_BITS
COEFFICIENTS = 64
_PAIR_SIZE = 7
"""The first value of a pair has no more than so many bits."""

HUFFMAN = np.dtype(
    [
        ("steps", np.int32, ENTRIES),  # for single codes
        ("pairs", np.int32, ENTRIES),  # the same, with a second code where it fits
        ("by_code", np.int32, 256),  # each code's step, in the order of the codes
        ("end", np.int64, 17),  # by length: the code after the last
        ("place", np.int64, 17),  # by length: what to add to a code for its place in `by_code`
    ]
)


@subroutine
def build_table(definition: int, is_ac: bool, table: Any) -> bool:
    """Fill in the steps for single codes, from a file's counts and symbols. False if invalid."""
    steps, code, place, filled = table.steps, 0, 0, 0
    for length in range(1, 17):
        count = load_byte(definition + length - 1)
        code = 2 * code + count
        if code >= 1 << length:  # no code is all ones
            return False
        table.end[length], table.place[length] = code, place + count - code
        for _ in range(count):
            symbol = load_byte(definition + 16 + place)
            zeros, size = symbol >> 4, symbol & 15
            if zeros and not is_ac:
                return False
            passed = zeros + 1 if size or zeros == 15 else COEFFICIENTS
            table.by_code[place] = step = (length + size) | passed << 8 | size << 16
            for entry in range(ENTRIES >> length):
                steps[np.uint64(filled + entry)] = step
            place, filled = place + 1, filled + (ENTRIES >> length)
    for entry in range(filled, ENTRIES):
        steps[np.uint64(entry)] = 0
    return True


@subroutine
def add_pairs(table: Any) -> None:
    """Fill in an AC table's pairs, from its steps."""
    steps = table.steps
    for entry in range(ENTRIES):
        step = np.int64(steps[entry])
        bits, passed, size = step & 0xFF, step >> 8 & 0xFF, step >> 16
        if 0 < bits < LOOKUP_BITS and 0 < size <= _PAIR_SIZE:
            known = LOOKUP_BITS - bits
            rest = entry & ((1 << known) - 1)
            if rest < table.end[np.uint64(known)]:  # the next code ends within the known bits
                first = (passed - 1) << 20 | signed_value(entry >> known, size) << 24
                step = (step & 0xFFFF) + steps[np.uint64(rest << bits)] + first
        table.pairs[entry] = step


@subroutine
def long_step(table: Any, word: int) -> int:
    """The step for a code, at the top of `word`, that is too long to look up. 0 if it is none."""
    length = LOOKUP_BITS + 1
    while length <= 16:
        code = top_bits(word, length)
        if code < table.end[length]:
            return int(table.by_code[(code + table.place[length]) & 0xFF])
        length += 1
    return 0
