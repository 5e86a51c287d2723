"""Reading byte ranges of many local files, in one call that releases the GIL."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numba import types
from numpy.typing import NDArray

from ppa.errors import ReadError
from ppa.native import kernel, subroutine

ByteArray = NDArray[np.uint8]
Int64Array = NDArray[np.int64]
Extents = Int64Array
"""A row for each range: the file's number, the offset and the length."""

MAX_OPEN = 128
"""Files kept open. Others are opened for each read, so any number stays within `ulimit -n`."""

DIRECT_IO_ALIGNMENT = 4096
"""Reads past the page cache start and end at multiples of this, in the file and in memory."""

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_READ_AHEAD_BYTES = 256 * 1024  # Linux reads ahead no more than its largest request for one call
_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_INT, _LONG = types.int32, types.int64
_open = types.ExternalFunction("open", _INT(_LONG, _INT))
_close = types.ExternalFunction("close", _INT(_INT))
_lseek = types.ExternalFunction("lseek", _LONG(_INT, _LONG, _INT))
_pread = types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
_fadvise = types.ExternalFunction("posix_fadvise", _INT(_INT, _LONG, _LONG, _INT))


class RangeReader(Protocol):
    """Reads many byte ranges at a time from a numbered list of files or objects."""

    def read_ahead(self, extents: Extents) -> None:
        """Start fetching ranges that will soon be read, without waiting for them."""

    def forget(self, extents: Extents) -> None:
        """Drop any cached copy of these ranges."""

    def read(self, extents: Extents, buffer: ByteArray, starts: Int64Array) -> None:
        """Read each range, whole, into `buffer` at its start."""

    def visit(self, reader: Callable[..., bool], extents: Extents, *arguments: Any) -> bool:
        """Let a kernel take what it wants of the ranges, with `read_range`.

        It is given the handles, `extents` and `arguments`. False means that `read` has to do it.
        """


@subroutine
def _descriptor(handles: Int64Array, file: int) -> int:
    descriptor, path, flags = handles[file]
    return int(descriptor) if descriptor >= 0 else int(_open(path, flags))


@subroutine
def _release(handles: Int64Array, file: int, descriptor: int) -> None:
    if handles[file, 0] < 0 <= descriptor:
        _close(descriptor)


@kernel
def _measure(handles: Int64Array, sizes: Int64Array) -> None:
    for file in range(len(handles)):
        descriptor = _descriptor(handles, file)
        sizes[file] = _lseek(descriptor, 0, os.SEEK_END)
        _release(handles, file, descriptor)


@kernel
def _advise(handles: Int64Array, extents: Extents, advice: int, piece: int) -> None:
    for row in range(len(extents)):
        file, offset, length = extents[row]
        descriptor = _descriptor(handles, file)
        for done in range(0, length, piece):
            _fadvise(descriptor, offset + done, min(piece, length - done), advice)
        _release(handles, file, descriptor)


@subroutine
def read_range(handles: Int64Array, file: int, offset: int, length: int, address: int) -> bool:
    """Read one range to a memory address, from a kernel. Returns whether all of it came."""
    descriptor = _descriptor(handles, file)
    got = _pread(descriptor, address, length, offset)
    _release(handles, file, descriptor)
    return bool(got == length)


@kernel
def _read(handles: Int64Array, extents: Extents, addresses: Int64Array, alignment: int) -> int:
    """Read ranges, widened to a power of two. Returns how many were read before one came short."""
    for row in range(len(extents)):
        file, offset, length = extents[row]
        descriptor, before = _descriptor(handles, file), offset & (alignment - 1)
        whole = (before + length + alignment - 1) & -alignment
        got = _pread(descriptor, addresses[row] - before, whole, offset - before)
        _release(handles, file, descriptor)
        if got < before + length:
            return row
    return len(extents)


def direct_io_starts(extents: Extents) -> tuple[Int64Array, int]:
    """Where a read with direct I/O can put each range in a buffer, and the room that they take."""
    before = extents[:, 1] % DIRECT_IO_ALIGNMENT
    whole = (before + extents[:, 2] + DIRECT_IO_ALIGNMENT - 1) & -DIRECT_IO_ALIGNMENT
    return whole.cumsum() - whole + before, int(whole.sum())


def supports_direct_io(path: str | os.PathLike[str]) -> bool:
    """Whether this file can be read with O_DIRECT, past the page cache."""
    with contextlib.suppress(OSError), open(os.open(path, _FLAGS | _O_DIRECT), "rb", 0) as file:
        return bool(_O_DIRECT and file.readinto(mmap.mmap(-1, DIRECT_IO_ALIGNMENT)))
    return False


class LocalRangeReader:
    """The `RangeReader` of local files.

    It uses `pread`, not `mmap`: as fast here, and a truncated file is an error, not a crash.
    """

    def __init__(
        self, paths: Sequence[str], *, keep_open: int = MAX_OPEN, cached: int | None = None
    ) -> None:
        """Files after the first `cached` are read with direct I/O, past the page cache."""
        self._paths = paths
        encoded = [os.fsencode(path) + b"\0" for path in paths]
        self._names = np.frombuffer(b"".join(encoded), np.uint8)
        lengths = np.array([len(name) for name in encoded], np.int64)
        # A row for each file: its descriptor or -1, the address of its name, and its flags.
        self._handles = np.full((len(paths), 3), (-1, 0, _FLAGS), np.int64)
        self._handles[len(paths) if cached is None else cached :, 2] |= _O_DIRECT
        self._handles[:, 1] = self._names.ctypes.data + lengths.cumsum() - lengths
        if keep_open:
            weakref.finalize(self, (opened := contextlib.ExitStack()).close).atexit = False
            for file in range(min(keep_open, len(paths))):
                self._handles[file, 0] = descriptor = self._open(file, self._handles[file, 2])
                opened.callback(os.close, descriptor)

    def _open(self, file: int, flags: int = _FLAGS) -> int:
        try:
            return os.open(self._paths[file], flags)
        except OSError as error:
            raise self._failure(file, error.strerror) from error

    def _failure(self, file: int, reason: str | None) -> ReadError:
        return ReadError(
            f"{self._paths[file]} can't be read: {reason}. Check the file and its disk."
        )

    def sizes(self) -> Int64Array:
        sizes = np.empty(len(self._handles), np.int64)
        _measure(self._handles, sizes)
        for file in np.flatnonzero(sizes < 0).tolist():
            with open(self._open(file), "rb") as opened:  # again, to learn why it failed
                sizes[file] = os.fstat(opened.fileno()).st_size
        return sizes

    def read_ahead(self, extents: Extents) -> None:
        if hasattr(os, "posix_fadvise"):
            _advise(self._handles, extents, os.POSIX_FADV_WILLNEED, _READ_AHEAD_BYTES)

    def forget(self, extents: Extents) -> None:
        if hasattr(os, "posix_fadvise"):
            _advise(self._handles, extents, os.POSIX_FADV_DONTNEED, 2**62)

    def read(self, extents: Extents, buffer: ByteArray, starts: Int64Array, align: int = 1) -> None:
        """For direct I/O, give `DIRECT_IO_ALIGNMENT`, an aligned buffer and `direct_io_starts`."""
        row = 0
        while row < len(extents):
            row += _read(self._handles, extents[row:], starts[row:] + buffer.ctypes.data, align)
            if row < len(extents):
                file, offset, length = extents[row].tolist()
                self._read_slowly(file, offset, buffer[starts[row] : starts[row] + length])
                row += 1

    def visit(self, reader: Callable[..., bool], extents: Extents, *arguments: Any) -> bool:
        return reader(self._handles, extents, *arguments)

    def _read_slowly(self, file: int, offset: int, into: ByteArray) -> None:
        """Finish a read that a signal or the size limit cut short, or say why it can't be."""
        with open(self._open(file), "rb") as opened:
            try:
                opened.seek(offset)
                got = opened.readinto(into.data)
            except OSError as error:
                raise self._failure(file, error.strerror) from error
        if got != len(into):
            raise self._failure(file, f"it ends before byte {offset + len(into):,}")
