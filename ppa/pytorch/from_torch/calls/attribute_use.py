"""Tells from its bytecode which attributes a method sets and which it reads, by their names."""

import contextlib
import dis
import inspect
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from ppa.pipeline.dependency_scan import is_users_file
from ppa.pytorch.from_torch.calls.continuation import codes_in
from ppa.pytorch.from_torch.calls.object_paths import held_objects


@dataclass
class AttributeUse:
    """The attributes that some code sets and reads, of whichever object."""

    written: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    _followed: set[types.CodeType] = field(default_factory=set)

    def add(self, code: types.CodeType, owner: type, last_line: int = sys.maxsize) -> None:
        """Adds a method's code up to a line, with the methods and properties that it names."""
        instructions = (it for inner in codes_in(code) for it in dis.get_instructions(inner))
        for instruction in instructions:
            if instruction.positions and (instruction.positions.lineno or 0) > last_line:
                continue
            if instruction.opname == "STORE_ATTR":
                self.written.add(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self.read.add(instruction.argval)
                self.add_member(instruction.argval, owner)

    def add_member(self, name: str, owner: type) -> None:
        """Adds the class's method or property of this name, if it has one of the user's."""
        member = inspect.getattr_static(owner, name, None)
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, types.FunctionType) and function.__code__ not in self._followed:
            self._followed.add(function.__code__)
            if is_users_file(function.__code__.co_filename):
                self.add(function.__code__, owner)


def adjusts_its_transforms(dataset: Any) -> bool:
    """Whether reading an item may set a transform's attribute, as `self.flip.p = 1` does.

    A stage would not follow that, least of all an op that has taken the transform's place.
    """
    use, settings = AttributeUse(), set[str]()
    with contextlib.suppress(Exception):  # looking into its objects may run their code
        for value, _ in held_objects(dataset):
            if hasattr(type(value), "__getitem__"):
                use.add_member("__getitem__", type(value))
            elif callable(value) and not isinstance(value, type):
                settings.update(getattr(value, "__dict__", ()))
    return bool(use.written & settings)
