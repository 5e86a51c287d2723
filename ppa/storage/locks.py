"""Exclusive locks on local files, also where the file system lacks `flock`."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


def has_flock(path: Path) -> bool:
    """Whether the file system of this file, which is created, supports `flock`.

    Lustre without its `flock` option, NFS without a lock daemon and many FUSE mounts don't.
    """
    with path.open("a+") as file:
        try:
            if filelock.lock_descriptor(file.fileno(), blocking=False):
                filelock.unlock_descriptor(file.fileno())
        except OSError as error:
            return error.errno not in _UNSUPPORTED
    return True


def _native_lock(path: Path) -> filelock.BaseFileLock:
    def append_only(descriptor: int) -> None:  # or each fork takes it for a log, which is slow
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)

    return filelock.FileLock(path, preserve_lock_file=True, on_acquired=append_only)


def soft_lock(path: Path) -> filelock.SoftFileLease:
    """A lock that needs no `flock`: a file beside `path`, which its holder keeps renewing.

    It is taken over at once from a dead process here, and after 30 s from another host.
    """
    return filelock.SoftFileLease(f"{path}.lease")


@dataclass(frozen=True)
class LocalLock:
    """The `FolderLock` of a local folder: a lock on a file, which forked workers don't inherit."""

    path: Path

    @contextlib.contextmanager
    def held(self, *, wait: bool) -> Iterator[bool]:
        lock = _native_lock(self.path) if has_flock(self.path) else soft_lock(self.path)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(lock.acquire(blocking=wait))
            yield lock.is_locked

    def confirm(self) -> None:
        pass
