"""Decorators that compile Python loops to native code with numba, and cache them on disk."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

F = TypeVar("F", bound=Callable[..., Any])


@functools.cache
def _digest(module: str) -> int:
    """A hash of a module's source, and of the modules whose native code it imports."""
    names = vars(sys.modules[module])
    native = (it for it in names.values() if type(it).__module__.startswith("numba."))
    used = sorted({it.__module__ for it in native if it.__module__.startswith("ppa.")} - {module})
    return zlib.crc32(Path(names["__file__"]).read_bytes() + str(list(map(_digest, used))).encode())


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("ppa").warning(
        "ppa is compiling native code that it has not needed before. That takes some seconds."
    )


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """numba's cache on disk, whose failures (a full disk, a torn file) only cost a compilation."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            if compiled := super().load_overload(*arguments):
                return compiled
        except Exception:  # unpickling may raise anything
            with contextlib.suppress(OSError):
                self.flush()
        _announce_compiling()
        return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def _private_folder() -> str:
    """A temporary folder of this user's. No other may write to it, since a cache holds code."""
    folder = Path(tempfile.gettempdir(), f"ppa-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    return str(folder)


def _cache_for(function: Callable[..., Any]) -> _OptionalCache | None:
    """A cache beside the source or in the user's home, else in a temporary folder, else None."""
    with contextlib.suppress(RuntimeError):  # numba's way to say that no place can be written to
        return _OptionalCache(function)
    chosen = numba.config.CACHE_DIR
    try:
        numba.config.CACHE_DIR = _private_folder()
        return _OptionalCache(function)
    except (OSError, RuntimeError):
        return None
    finally:
        numba.config.CACHE_DIR = chosen


# Without its runtime a loop can't allocate. numba frees an array after the last mention of
# its name, which is too soon for code that goes on by address.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def _with_digest(function: F) -> F:
    # numba names the cache after this, and by itself notices changes only to the loop's own file.
    function.__qualname__ += f"_{_digest(function.__module__):08x}"
    return function


def _compiled(function: F, cache: bool = False, **options: bool) -> F:
    compiled = numba.njit(no_cfunc_wrapper=True, **_OPTIONS, **options)(_with_digest(function))
    if cache and (kept := _cache_for(function)):
        compiled._cache = kept
    return cast(F, compiled)


class FunctionPointer:
    """A native function that kernels call by its address. It is compiled when that is first read.

    So a pipeline compiles only the functions that it uses, and each of them only once.
    """

    def __init__(self, function: Callable[..., None], argument_types: tuple[Any, ...]) -> None:
        self._function, self._signature = _with_digest(function), (argument_types, numba.void)

    @functools.cached_property
    def address(self) -> int:
        compiled: Any = CFunc(self._function, self._signature, {}, dict(_OPTIONS))
        compiled._cache = _cache_for(self._function) or compiled._cache
        compiled.compile()
        self._compiled = compiled  # which owns the code
        return int(compiled.address)


def kernel(function: F) -> F:
    """Compile `function` to a cached native loop that releases the GIL. Callers own all memory."""
    return _compiled(function, cache=True, nogil=True)


def kernel_holding_gil(function: F) -> F:
    """As `kernel`, for a loop so brief that releasing the GIL would take longer."""
    return _compiled(function, cache=True)


def subroutine(function: F) -> F:
    """Compile a helper that only kernels call, and never Python, which is quicker to compile."""
    return _compiled(function, no_cpython_wrapper=True)
