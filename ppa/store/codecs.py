"""Compression. Each value is compressed alone, so that any one can be read without the rest."""

import numpy as np
import pyarrow as pa

from ppa.store.values import ByteArray

# On pixels, higher levels save under 3% more and take several times as long to write.
_LEVELS = {"lz4": None, "zstd": 1, "gzip": 1}


class Codec:
    """A compressor of single values, by name. It releases the GIL. Not thread-safe."""

    def __init__(self, name: str) -> None:
        self._codec = None if name == "none" else pa.Codec(name, _LEVELS[name])

    def compress(self, flat: ByteArray) -> ByteArray:
        if self._codec is None or not len(flat):
            return flat
        return np.frombuffer(self._codec.compress(flat), np.uint8)

    def decompress(self, stored: ByteArray, length: int) -> ByteArray:
        if self._codec is None or not length:
            return stored
        return np.frombuffer(self._codec.decompress(stored, length), np.uint8)
