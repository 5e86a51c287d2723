"""Logging the files that users' code opens through Python, and telling data from the rest."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

PROBED = -1
"""In place of `open`'s flags: the code only asked whether the path exists."""

_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_SYSTEM_PREFIXES = (
    *("/proc/", "/sys/", "/dev/", "/etc/", "/lib/", "/lib64/", "/bin/", "/sbin/", "/var/cache/"),
    *(f"/usr/{name}/" for name in ("lib", "lib64", "bin", "sbin", "share/locale", "local/lib")),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")),
    *(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix)),
    str(Path(__file__).parents[1]) + os.sep,
)
_CODE_PATH_PARTS = ("-packages/", "__pycache__", ".so.", ".dist-info", ".egg-info")
_CODE_SUFFIXES = (".py", ".pyc", ".so", ".nbi", ".nbc")
_SIDE_FILE_SUFFIXES = (".lock", "/lock.mdb", "-shm", "-wal", "-journal")
"""Of the files that databases write to even while they are only read."""


class FileAccess(NamedTuple):
    """One opening of a file: its path as the code gave it, and the flags of `open`."""

    path: str
    flags: int


_logs: list[list[FileAccess]] = []


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _logs and event in ("open", "os.listdir", "os.scandir"):
        path, flags = arguments[0], arguments[2] if event == "open" else os.O_RDONLY
        if isinstance(path, str | bytes | os.PathLike):
            _logs[-1].append(FileAccess(os.fsdecode(path), flags))


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


@contextlib.contextmanager
def log_python_accesses() -> Iterator[list[FileAccess]]:
    """Gives a list that gains each file that Python opens, and each folder that it lists."""
    _install_hook()
    _logs.append(log := list[FileAccess]())
    try:
        yield log
    finally:
        _logs.pop()


def _is_data(path: str) -> bool:
    """False for code, which is fingerprinted, and the system's files, which vary by machine."""
    absolute = os.path.abspath(path)
    if absolute.startswith(_SYSTEM_PREFIXES) and not absolute.startswith("/dev/shm/"):
        return False
    is_code = absolute.endswith(_CODE_SUFFIXES) or any(it in absolute for it in _CODE_PATH_PARTS)
    is_searched = absolute in sys.path_importer_cache or path in (".", *sys.path)
    return not (is_code or is_searched or absolute.endswith(_SIDE_FILE_SUFFIXES))


def data_paths_read(accesses: Iterable[FileAccess], written: set[str]) -> list[str]:
    """The paths of the data that was read or looked for, in order.

    `written` gains the files that the code wrote: its logs and temporary files, and no inputs.
    """
    read, probed = dict[str, None](), dict[str, None]()
    for path, flags in dict.fromkeys(accesses):
        if flags == PROBED:
            probed[path] = None
        elif flags & _WRITE_FLAGS:
            written.add(path)
        else:
            read[path] = None
    paths = (path for path in read | probed if path and path not in written and _is_data(path))
    return [path for path in paths if path in read or not os.path.isdir(path)]
