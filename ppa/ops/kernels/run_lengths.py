"""The kernel that paints a mask from COCO's compressed run lengths."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.native import kernel

_FIRST_CHARACTER, _GOES_ON, _NEGATIVE, _MOST_BITS = 48, 32, 16, 50


@kernel
def paint_runs(text: NDArray[np.uint8], out: NDArray[Any], value: int, overlap: int) -> bool:
    """Set the mask's pixels in `out` to `value`, or to `overlap` where they are not 0 already.

    Runs go down the columns, outside and inside the mask in turn. Each is written in characters of
    five bits, and from the fourth on as its difference from the last but one. Returns whether they
    cover the image exactly.
    """
    height, width = out.shape
    done = count = bits = run = last = last_but_one = 0
    for at in range(len(text)):
        character = int(np.int64(text[at])) - _FIRST_CHARACTER
        run |= (character & 31) << bits
        bits += 5
        if not 0 <= character < 2 * _GOES_ON or bits > _MOST_BITS:
            return False
        if character & _GOES_ON:
            continue
        if character & _NEGATIVE:
            run -= 1 << bits
        if count > 2:
            run += last_but_one
        if run < 0 or done + run > height * width:
            return False
        column, row = divmod(done, height)
        for _ in range(run if count % 2 else 0):
            out[row, column] = overlap if out[row, column] else value
            row += 1
            if row == height:
                column, row = column + 1, 0
        done, count, last_but_one, last = done + run, count + 1, last, run
        bits = run = 0
    return bool(done == height * width and bits == 0)
