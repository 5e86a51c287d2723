"""Finds and hashes all that a callable depends on: its code, helpers, parameters and generators.

The user's code counts by its bytecode, which is what runs, and which comments, docstrings and line
numbers leave alone. An installed library's counts by its name, and its version is kept apart.
"""

import contextlib
import copy
import dataclasses
import dis
import hashlib
import importlib
import importlib.util
import logging
import marshal
import os
import random
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent.parent) + os.sep,
    "<frozen",
)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, type(...))
_SHARED_STATE = ("multiprocessing.synchronize", "multiprocessing.heap")
"""The modules of a shared value's lock and place in memory, which differ each time it is made."""
_MAX_DEPTH = 60
_UNOPENED = repr(None)
"""Stands for an open file, so that opening one on first use changes only `OPEN_FILES`."""

PARAMETERS, OPEN_FILES = "its parameters", "its open files"
DERIVED = {"ppa.derived": True}
"""The metadata of a dataclass's field that follows from its others, and so is left out."""


def _digest(data: Any) -> str:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return xxhash.xxh3_64_hexdigest(data)


def is_users_file(file: str | None) -> bool:
    return file is not None and not file.startswith(_LIBRARIES) and "-packages/" not in file


def _is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if module is None:
        return any(isinstance(value, types.FunctionType) for value in vars(cls).values())
    return cls.__module__ == "__main__" or is_users_module(module)


def is_users_module(value: object) -> bool:
    if not isinstance(value, types.ModuleType):
        return False
    folders = vars(value).get("__path__") or [None]  # a folder without __init__.py has no file
    return is_users_file(vars(value).get("__file__") or next(iter(folders)))


def _is_generator(value: object) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    torch = sys.modules.get("torch")
    return isinstance(value, kinds) or (torch is not None and isinstance(value, torch.Generator))


def _is_monai_reader(value: object) -> bool:
    return any(it.__module__ == "monai.data.image_reader" for it in type(value).__mro__)


def _held_open(handle: Any) -> list[str]:
    """The file that an object reads from: a plain one, or one of HDF5, LMDB or SQLite."""
    ways = (
        lambda: handle.name if handle.readable() else None,
        lambda: handle.file.filename,  # h5py's files, groups and datasets
        lambda: os.path.join(handle.path(), "data.mdb"),
        lambda: handle.path(),
        lambda: handle.filename,
        lambda: handle.name if handle.mode == "r" else None,
    )
    paths: list[object] = []
    for way in ways:
        with contextlib.suppress(Exception):  # any object may be asked, and may raise anything
            paths.append(way())
    if (sqlite := sys.modules.get("sqlite3")) and isinstance(handle, sqlite.Connection):
        with contextlib.suppress(sqlite.Error):
            paths += [row[2] for row in handle.execute("PRAGMA database_list")]
    return [os.fspath(it) for it in paths if isinstance(it, str | Path) and os.path.isfile(it)]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "KW_NAMES":  # which Python 3.11 does not look up
            yield instruction._replace(argval=code.co_consts[instruction.arg or 0])
        elif instruction.opname != "NOP":
            yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)


class DependencyScan:
    """A walk over all that an object reaches, which hashes it and lists generators and files."""

    def __init__(self, root: object, *, contents: bool = True) -> None:
        """Without `contents`, arrays are not read, which is enough to find the generators."""
        self._contents = contents
        self.digests: dict[str, str] = {}
        """By the name of each function, class, variable and attribute that was reached."""
        self.generators: list[Any] = []
        self.libraries: set[str] = set()
        """The installed modules that were reached."""
        self.files: set[str] = set()
        """The files that it holds open."""
        self._seen: dict[int, tuple[object, str]] = {}
        self._classes: set[tuple[type, bool]] = set()
        self._depth = 0
        self._record(PARAMETERS, self._describe(root))

    def _record(self, name: str, description: str) -> None:
        self.digests[name] = _digest(self.digests.get(name, "") + description)

    def _describe(self, value: Any) -> str:
        """A text for the value that is the same for equal values, in any process."""
        if type(value) in _SCALARS:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, type(value).__name__  # what a cycle finds
            if self._depth < _MAX_DEPTH:
                self._depth += 1
                text = self._contents_text(value)
                self._seen[id(value)] = value, text if text == _UNOPENED else _digest(text)
                self._depth -= 1
        return self._seen[id(value)][1]

    def _contents_text(self, value: Any) -> str:
        if _is_generator(value):  # its state is no parameter, since ppa seeds it
            self.generators.append(value)
            return "generator"
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if is_users_module(value):  # one that is held as a value, such as a module of settings
            plain = (*_SCALARS, list, tuple, dict)
            settings = {k: v for k, v in vars(value).items() if k[0] != "_" and type(v) in plain}
            return self._describe(settings)
        if isinstance(value, types.ModuleType):
            self.libraries.add(value.__name__)
        if isinstance(value, types.ModuleType | types.CodeType | logging.Logger):
            return getattr(value, "__name__", type(value).__name__)
        if type(value).__module__ in _SHARED_STATE:
            return type(value).__name__
        if isinstance(value, property):
            return self._describe(value.fget)
        if isinstance(value, set | frozenset):
            return str(sorted(map(self._describe, value)))
        if type(value) in (list, tuple, dict):
            return self._container(value)
        return self._array(value) or self._instance(value)

    def _container(self, value: Any) -> str:
        if len(value) > 100:  # a dataset's list of files may have millions
            with contextlib.suppress(ValueError):
                return _digest(marshal.dumps(value, 2))
        # A copy, since describing a function may import a module that adds to a registry.
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        return str([(self._describe(key), self._describe(item)) for key, item in items])

    def _array(self, value: Any) -> str | None:
        torch = sys.modules.get("torch")
        if not self._contents and isinstance(value, (np.ndarray, torch.Tensor if torch else ())):
            return "array"
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
            flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # an empty one may have 0
            return f"{value.dtype}{tuple(value.shape)}{_digest(flat.numpy())}"
        if not isinstance(value, np.ndarray):
            return None
        if isinstance(value, np.memmap) and value.filename:  # it may be far larger than memory
            whole, status = value, os.stat(value.filename)
            while isinstance(whole.base, np.memmap):
                whole = whole.base
            place = value.offset + value.ctypes.data - whole.ctypes.data
            contents = f"{status.st_size} {status.st_mtime_ns} {place} {value.strides}"
        elif value.dtype.hasobject:
            contents = self._describe(value.tolist())
        else:
            contents = _digest(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return f"{value.dtype}{value.shape}{contents}"

    def _instance(self, value: Any) -> str:
        attributes = dict(getattr(value, "__dict__", {}))
        if "__wrapped__" in attributes or isinstance(value, staticmethod | classmethod):
            return self._describe(value.__wrapped__)
        if isinstance(value, types.MethodType):
            return self._describe((value.__func__, value.__self__))
        for attribute in filter(_is_generator, attributes.values()):
            self._describe(attribute)
        if any(it.__module__.startswith("albumentations") for it in type(value).__mro__):
            # What its last call left, and a table whose order differs between processes.
            for name in ("params", "label_manager", "is_sequence_input", "_key2func"):
                attributes.pop(name, None)
            return self._describe((type(value), attributes))
        if "filenames" in attributes and _is_monai_reader(value):  # which its last call left
            vars(value := copy.copy(value)).pop("filenames")
        try:  # what pickle would keep, which leaves out open files and the like
            kept = value.__reduce_ex__(4)
        except Exception:
            if files := _held_open(value):
                self.files.update(files)
                self._record(OPEN_FILES, f"{files} {getattr(value, 'name', '')}")
                self.libraries.add(type(value).__module__)
                return _UNOPENED
            return self._describe((type(value), attributes))
        if isinstance(kept, str):
            self.libraries.add(str(getattr(value, "__module__", None) or type(value).__module__))
            return kept
        parts = [list(part) if isinstance(part, Iterator) else part for part in kept]
        if parts[1][:1] and parts[1][0] is type(value):
            parts[1] = (self._class(type(value), made=True), *parts[1][1:])
        if dataclasses.is_dataclass(value):
            for name in (it.name for it in dataclasses.fields(value) if it.metadata == DERIVED):
                parts[2] = {key: item for key, item in dict(parts[2]).items() if key != name}
        return self._describe(parts)

    def _class(self, cls: type, made: bool = False) -> str:
        """Describes a class. For an object already `made`, its state stands for `__init__`."""
        if not _is_users_class(cls):
            self.libraries.add(cls.__module__)
            return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"
        if (cls, made) not in self._classes:
            self._classes.add((cls, made))
            for name, member in list(vars(cls).items()):
                is_method = isinstance(member, types.FunctionType)
                counts = is_method or not name.startswith(("__", "_abc"))
                if counts and not (made and name == "__init__"):
                    self._variable(f"{cls.__name__}.{name}", member)
        return cls.__name__ + str([self._class(base, made) for base in cls.__bases__])

    def _variable(self, name: str, value: object) -> str:
        """Records a variable's data under its name. A function or class has an entry of its own."""
        if isinstance(value, types.ModuleType):  # the members that are used have their own
            if not is_users_module(value):
                self.libraries.add(value.__name__)
            return value.__name__
        description = self._describe(value)
        if not isinstance(value, types.FunctionType | type):
            self._record(name, description)
            return name
        return description

    def _function(self, function: types.FunctionType) -> str:
        code, closed = function.__code__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a cell may be empty
                if name != "__class__":
                    closed.append((name, cell.cell_contents))
        if not is_users_file(
            code.co_filename
        ):  # a library's decorator may wrap the user's function
            self.libraries.add(str(function.__module__))
            wrapped = self._describe(getattr(function, "__wrapped__", None))
            return f"{str(function.__module__).partition('.')[0]}.{function.__qualname__}{wrapped}"

        steps = list(_instructions(code))
        words = [step.argval for step in steps if isinstance(step.argval, str)]
        used = closed + [
            (step.argval, function.__globals__[step.argval])
            for step in steps
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__
        ]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                name = ("." * level.argval if type(level.argval) is int else "") + step.argval
                used.append((name, _imported(name, function.__globals__.get("__package__"))))
                if used[-1][1] is None:
                    self.libraries.add(name)
        found = dict(used)
        for module in (queue := list(found.values())):
            if is_users_module(module):
                members = {word: vars(module)[word] for word in words if word in vars(module)}
                fresh = {f"{module.__name__}.{word}": member for word, member in members.items()}
                queue += [member for name, member in fresh.items() if name not in found]
                found |= fresh
        text = [(step.opname, self._describe(step.argval)) for step in steps]
        defaults = self._describe((function.__defaults__, function.__kwdefaults__))
        names = [self._variable(name, value) for name, value in found.items()]
        self._record(function.__qualname__.rpartition("<locals>.")[2], f"{text}{defaults}{names}")
        return function.__name__


def digest_of(value: object) -> str:
    """One digest of all that a value reaches."""
    digests = sorted(DependencyScan(value).digests.items())
    return hashlib.sha256(ascii(digests).encode()).hexdigest()[:16]


def module_location(name: str) -> str | None:
    """A top-level module's file, or a namespace package's folder. Nothing is imported."""
    with contextlib.suppress(ImportError, ValueError):
        if name.isidentifier() and (found := importlib.util.find_spec(name)):
            places = [found.origin] if found.has_location else found.submodule_search_locations
            return next(filter(None, places or ()), None)
    return None


def _imported(name: str, package: str | None) -> types.ModuleType | None:
    """A module that a function imports as it runs: the user's, or torch, which must be seeded."""
    with contextlib.suppress(ImportError, ValueError):
        name = importlib.util.resolve_name(name, package)
        if name.startswith("torch") or is_users_file(module_location(name.partition(".")[0])):
            return importlib.import_module(name)
    return None
