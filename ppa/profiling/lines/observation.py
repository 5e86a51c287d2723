"""Traces a few reads of a dataset, to see which of the user's lines run and which draws first."""

import contextlib
import inspect
import os
import random
import site
import sys
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
from PIL import Image

import ppa
from ppa.engine.random_generators import RandomGenerators

Line = tuple[CodeType, int]

_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_NOT_USERS = ("<frozen", *(os.path.join(it, "") for it in (*_LIBRARIES, *ppa.__path__)))
_WATCHED_VISITS = 3
"""Comparing the generators' states is slow, so it is done only for a loop's first turns."""
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_IMMUTABLE = (int, float, str, bytes, tuple, os.PathLike, np.generic, type(None))


def is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_NOT_USERS)


@contextlib.contextmanager
def tracing(trace: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def _function_of(frame: FrameType) -> FunctionType | None:
    """The global function or the method that a frame runs. None for a lambda, a generator etc."""
    code = frame.f_code
    if code.co_flags & inspect.CO_GENERATOR or code.co_name.startswith("<"):
        return None
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    named = frame.f_globals.get(code.co_qualname.partition(".")[0])
    classes = (*type(first).__mro__, *([named] if isinstance(named, type) else []))
    for it in (named, *(member for cls in classes for member in vars(cls).values())):
        if isinstance(it, FunctionType | staticmethod | classmethod | property):
            function = inspect.unwrap(it.fget if isinstance(it, property) else it)  # type: ignore[arg-type]
            if getattr(function, "__code__", None) is code:
                return function  # type: ignore[no-any-return]
    return None


def _is_array(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    return isinstance(value, Image.Image) or (
        isinstance(value, np.ndarray | tensor) and value.ndim > 0
    )


class LineObserver:
    """What tracing shows of the user's functions. It measures no time, since it slows them down."""

    def __init__(self, generators: RandomGenerators, own_files: Collection[str]) -> None:
        """`own_files` count as the user's even if they are installed."""
        self._generators, self._own_files = generators, own_files
        self._functions: dict[CodeType, FunctionType | None] = {}
        self._stack: list[Line] = []
        self._visits, self._states = Counter[Line](), list[bytes]()
        self.visits = Counter[Line]()
        """The most times that one read ran each line. Line 0 counts a function's calls."""
        self.first_draw: tuple[Line, ...] = ()
        """The calls that led to it, from the outermost to the line itself."""
        self.drawing: set[Line] = set()
        """The lines that draw, themselves or in what they call."""
        self.arrays = defaultdict[CodeType, set[str]](set)
        """Each function's variables that held an image, an array or a tensor."""
        self.mutable = defaultdict[CodeType, set[str]](set)
        self.owners: dict[CodeType, type] = {}
        """The class of each method's `self`."""

    @property
    def functions(self) -> list[FunctionType]:
        return [function for function in self._functions.values() if function]

    def observe(self, read: Callable[[], object]) -> None:
        self._stack, self._visits, self._states = [], Counter(), self._generators.snapshot()
        with tracing(self._on_call):
            read()
        self.visits |= self._visits

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if code not in self._functions:
            is_own = is_users(code) or code.co_filename in self._own_files
            self._functions[code] = _function_of(frame) if is_own else None
        if not self._functions[code]:
            return None
        self._visits[code, 0] += 1
        if self._visits[code, 0] <= _WATCHED_VISITS:
            self._look_for_draw()
            if code.co_argcount:
                self.owners.setdefault(code, type(frame.f_locals[code.co_varnames[0]]))
        self._stack.append((code, 0))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        line = frame.f_code, frame.f_lineno
        if min(self._visits[line], self._visits[self._stack[-1]]) <= _WATCHED_VISITS:
            self._look_for_draw()
            self._look_at_variables(frame)
        if event == "line":
            self._visits[line] += 1
            self._stack[-1] = line
        elif event == "return":
            self._stack.pop()
        return self._on_event

    def _look_for_draw(self) -> None:
        if (states := self._generators.snapshot()) != self._states:
            self._states = states
            self._note_draw()

    def _note_draw(self) -> None:
        self.first_draw = self.first_draw or tuple(it for it in self._stack if it[1])
        self.drawing.update(self._stack)

    def _look_at_variables(self, frame: FrameType) -> None:
        code = frame.f_code
        known = {*code.co_varnames[: code.co_argcount], *self.mutable[code]}
        for name, value in frame.f_locals.items():
            if isinstance(value, _GENERATORS) and name not in known:
                self._note_draw()  # a generator made on the spot, whose draws we can't see
            if _is_array(value):
                self.arrays[code].add(name)
            if not isinstance(value, _IMMUTABLE):
                self.mutable[code].add(name)
