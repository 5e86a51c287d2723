"""The ways in which Pillow's pixels differ between its versions. The ops follow the one here."""

import PIL

_VERSION = tuple(int(it) for it in PIL.__version__.split(".")[:2])

REORDERS_RESIZE_PASSES = _VERSION >= (13, 0)
ROUNDS_BLENDS = _VERSION >= (13, 1)
"""To the nearest level. Earlier versions round down."""
STRETCHES_IN_INTEGERS = _VERSION >= (13, 1)
"""In `autocontrast`. Earlier versions use floats, which can fall just short of a level."""
