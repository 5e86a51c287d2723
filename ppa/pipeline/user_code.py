"""Imports users' functions, named as `file.py:function` or `package.module:function`."""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ppa.errors import InputError, unknown_name_text
from ppa.pipeline.paths import absolute_path

R = TypeVar("R")
_OURS = str(Path(__file__).parent.parent) + os.sep


def absolute_reference(call: object) -> object:
    """A `file.py:function` with its path made absolute. Modules' names and callables pass."""
    if callable(call):
        return call
    where, _, name = call.rpartition(":") if isinstance(call, str) else ("", "", "")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError("names no function")
    return f"{absolute_path(where) if where.endswith('.py') else where}:{name}"


def callable_name(call: object) -> str:
    if isinstance(call, str):
        return call.rpartition(":")[2].rpartition(".")[2]
    call = call.func if isinstance(call, functools.partial) else call
    return str(getattr(call, "__name__", type(call).__name__)).strip("<>")


def user_traceback(error: BaseException) -> str:
    """The error's traceback as text, without ppa's own frames."""
    told = traceback.TracebackException.from_exception(error)
    told.stack[:] = [frame for frame in told.stack if not frame.filename.startswith(_OURS)]
    return "".join(told.format()).rstrip()


def run_user_setup(what: str, function: Callable[[], R]) -> R:
    """Run users' code that sets things up. Its failure is then bad input."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is kept for results
            return function()
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} failed. Fix this error:\n{user_traceback(error)}") from error


def import_callable(call: str | Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(call, str):
        return call
    where, _, name = call.rpartition(":")
    found: Any = import_module(where)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(found).items() if callable(value)]
            raise InputError(f"{where}: {unknown_name_text('function', part, known)}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{call} is a {type(found).__name__}. Name a function.")
    return found  # type: ignore[no-any-return]


def import_module(where: str) -> types.ModuleType:
    """A user's module, by its file's path or by its name."""
    if where.endswith(".py"):
        return _module_in(Path(where))
    return run_user_setup(f"importing {where}", lambda: importlib.import_module(where))


def _module_in(path: Path) -> types.ModuleType:
    """Imports a file under a name made from its contents, so that an edited file is read again."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}. Correct the path.") from None
    name = f"_ppa_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the helpers beside it
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    with contextlib.ExitStack() as undo:
        undo.callback(sys.modules.pop, name)
        scope = vars(module)
        run_user_setup(f"importing {path}", lambda: exec(compile(source, path, "exec"), scope))
        undo.pop_all()
    cloudpickle.register_pickle_by_value(module)  # no other process could import that name
    return module
