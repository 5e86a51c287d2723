"""An exclusive lock on a file, for any file system. `lease.py` is the same for URLs."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path

import filelock

LEASE_SUFFIX = ".lease"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


def has_flock(path: Path) -> bool:
    """Whether the file system of this file, which is created, supports `flock`.

    Lustre without its `flock` option, NFS without a lock daemon and many FUSE mounts don't.
    """
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
        except OSError as error:
            return error.errno not in _UNSUPPORTED
    return True


def lease_for(path: Path) -> filelock.SoftFileLease:
    """A lock that needs no `flock`: a file beside `path`, which its holder keeps renewing.

    It is taken over at once from a dead process here, and after 30 s from another host.
    """
    return filelock.SoftFileLease(f"{path}{LEASE_SUFFIX}")


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold the lock, and give whether it was had. Forked workers don't inherit it.

    It is free again however its holder ends. Without `flock` it is a lease.
    """
    lock = filelock.FileLock(path, preserve_lock_file=True) if has_flock(path) else lease_for(path)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
