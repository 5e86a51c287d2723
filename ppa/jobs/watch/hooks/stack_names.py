"""Naming the transform or the line that a loader's call stack is in."""

from __future__ import annotations

import functools
import os
from types import FrameType
from typing import Any, NamedTuple

_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen")
_HOOKS = os.path.dirname(__file__)
_PLUMBING = ("_call_impl", "_wrapped_call_impl", "<listcomp>", "<dictcomp>")
_TAKE_LOCALS = frozenset(("locals", "vars", "eval", "exec"))
_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__")


class StackFrame(NamedTuple):
    """One call under way. `owner` is the object that was called, if it is not a function."""

    file: str
    line: int
    module: str
    function: str
    owner: Any

    @property
    def name(self) -> str:
        return self.function if self.owner is None else type(self.owner).__name__


class StackName(NamedTuple):
    """A transform or function, the user's own line within it, and the innermost function."""

    stage: str
    file: str | None
    line: int | None
    innermost: str


@functools.cache
def _is_users(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return not (installed or file.startswith(_STANDARD_LIBRARY))


def _is_container(owner: Any) -> bool:
    """Whether it only runs other transforms, as a `Compose`, `RandomApply` or `OneOf` does."""
    members = getattr(owner, "__dict__", {})
    names = (*members, *members.get("_modules", ()))
    return "transforms" in names or type(owner).__name__ == "Sequential"


def _owner(frame: FrameType) -> Any:
    """The `self` of a call that another thread is in. It is safe to ask once for each frame.

    Before Python 3.13, `f_locals` refreshes a dict, the same one that `locals()` returns. A second
    refresh frees the old values, and a tensor lets go of the GIL as it is freed. The other thread
    may then end the call while its variables are being read, which crashes the process.
    """
    code = frame.f_code
    if code.co_name not in ("__call__", "forward") or _TAKE_LOCALS.intersection(code.co_names):
        return None
    return frame.f_locals.get("self")


def frames_below(
    frame: FrameType | None, top: FrameType, owners: dict[FrameType, Any]
) -> list[StackFrame]:
    """The calls from the one that `top` made down to `frame`. Empty if `top` has returned.

    `owners` carries each frame's owner from one sample of a thread to the next.
    """
    known = dict(owners)
    owners.clear()
    found = []
    while frame is not None and frame is not top:
        found.append((frame, frame.f_lineno))  # first, since the thread may soon run on
        frame = frame.f_back
    frames = []
    for it, line in reversed(found if frame else ()):
        code = it.f_code
        if code.co_name not in _PLUMBING and not code.co_filename.startswith(_HOOKS):
            owner = owners[it] = known[it] if it in known else _owner(it)
            function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
            module = it.f_globals.get("__name__", "")
            frames.append(StackFrame(code.co_filename, line, module, function, owner))
    return frames


def _stage_index(frames: list[StackFrame], users: list[int]) -> int:
    if containers := [n for n, it in enumerate(frames) if _is_container(it.owner)]:
        inner = range(containers[-1] + 1, len(frames))
        # A library may call each member through helpers, as MONAI does.
        members = (n for n in inner if frames[n].owner is not None or n in users)
        is_function = inner and "." not in frames[inner[0]].function  # and not its own method
        return next(members, inner[0] if is_function else containers[-1])
    start = users[-1] + 1 if users else 0
    if called := [n for n in range(start, len(frames)) if frames[n].owner is not None]:
        return called[0]
    if users:
        return users[-1]
    if datasets := [it for it in frames if it.function.endswith(_DATASET_METHODS)]:
        return max(n for n, it in enumerate(frames) if it.file == datasets[-1].file)
    return min(1, len(frames) - 1)  # what torch's `fetch` called: the collate function


def name_stack(frames: list[StackFrame]) -> StackName:
    """Name a stack by a `Compose`'s member, or else the user's line, or else the dataset's code."""
    users = [n for n, it in enumerate(frames) if _is_users(it.file)]
    stage, last = _stage_index(frames, users), frames[-1]
    innermost = f"{last.module}.{last.function}"
    if not users or users[-1] < stage:
        return StackName(frames[stage].name, None, None, innermost)
    own = frames[users[-1]]
    return StackName(frames[stage].name, own.file, own.line, innermost)
