"""Gives a forked worker its own position in each file that it inherited open.

A fork shares those positions with its parent and its siblings, so a dataset that seeks and then
reads would get the record that another worker asked for. A file that is written from start to
end, such as a log, must keep sharing its position, or the processes would overwrite each other.
"""

import contextlib
import fcntl
import functools
import gc
import io
import os
import stat
from typing import NamedTuple

_DESCRIPTORS = "/proc/self/fd"
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | getattr(os, "O_DIRECT", 0)


class _OpenFile(NamedTuple):
    """A regular file that is open for reading, as it was just before the fork."""

    descriptor: int
    status: os.stat_result
    flags: int
    position: int

    @property
    def may_be_a_log(self) -> bool:
        """Whether a write with no seek before it would extend the file."""
        overwrites = self.flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR
        return overwrites and self.position == self.status.st_size

    def reopen(self) -> None:
        with contextlib.suppress(OSError):  # another thread has closed it since
            if os.path.samestat(os.fstat(self.descriptor), self.status):
                own = os.open(f"{_DESCRIPTORS}/{self.descriptor}", self.flags & _KEPT_FLAGS)
                os.lseek(own, self.position, os.SEEK_SET)
                os.dup2(own, self.descriptor, os.get_inheritable(self.descriptor))
                os.close(own)


def _readable_files() -> dict[int, _OpenFile]:
    """The files that are open for reading, except those behind standard output and error."""
    files, streams = {}, list[os.stat_result]()
    for descriptor in sorted(map(int, os.listdir(_DESCRIPTORS))):
        with contextlib.suppress(OSError):  # closed since, as the listing's own is
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor in (1, 2):
                streams.append(status)
            readable = stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY
            if readable and not any(os.path.samestat(status, stream) for stream in streams):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                files[descriptor] = _OpenFile(descriptor, status, flags, position)
    return files


def _flushed_file_objects(descriptors: set[int]) -> dict[int, io.FileIO]:
    """The raw file object of each descriptor. Unflushed, its buffer is written by every fork."""
    found, kinds = {}, {io.FileIO, io.BufferedRandom, io.TextIOWrapper}
    for file in [it for it in gc.get_objects() if type(it) in kinds] if descriptors else ():
        with contextlib.suppress(ValueError, OSError):  # closed, or in memory
            if file.fileno() in descriptors:
                file.flush()
                if isinstance(file, io.FileIO):
                    found[file.fileno()] = file
    return found


def _reopen_and_seek(file: _OpenFile, raw: io.FileIO, position: int, whence: int = 0) -> int:
    if whence == os.SEEK_SET or position:  # a flush seeks by 0 from where it is
        del raw.seek
        file.reopen()
    return io.FileIO.seek(raw, position, whence)


class InheritedFiles:
    """Notes open files before a fork, so that the child can get its own position in each.

    Make it before the fork, and `unshare` in it.

    The positions are noted beforehand, since the parent may move them while the fork starts.
    """

    def __init__(self) -> None:
        self._files = _readable_files() if os.path.isdir(_DESCRIPTORS) else {}
        logs = {descriptor for descriptor, file in self._files.items() if file.may_be_a_log}
        self._undecided = _flushed_file_objects(logs)
        if self._undecided:
            self._files = _readable_files()  # flushing has moved them

    def unshare(self) -> None:
        """Reopens each file. One that may be a log is reopened only if the worker seeks in it."""
        for descriptor, file in self._files.items():
            if raw := self._undecided.get(descriptor):
                raw.seek = functools.partial(_reopen_and_seek, file, raw)  # type: ignore[method-assign]
            else:
                file.reopen()
