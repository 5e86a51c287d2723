"""Records the stage and sample that each thread is at, where another process can read them.

A thread that is stuck in native code may hold the GIL, and then nothing in its process can say
where it is. So the stage and the sample go into shared memory beforehand. `watchdog.py` reads them.
"""

import faulthandler
import fcntl
import gc
import itertools
import mmap
import os
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from ppa.engine.workers.memory_files import create_memory_file
from ppa.errors import Error

if TYPE_CHECKING:
    from ppa.engine.sample_index import SampleIndex

STACK_SIGNAL = signal.SIGURG
"""Makes a thread append its stack to the board's file. A process that isn't ready ignores it."""

_SLOTS = 1024
_HEADER, _COUNT = struct.Struct("Qd"), struct.Struct("Q")
_RECORD, _STACK = struct.Struct("QQ200s800s"), struct.Struct("Q3000s")
_SLOT_BYTES = 4096
MAX_STACK_FRAMES = 12
PACKAGE_DIR = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class ActivityRecord(NamedTuple):
    """The stage and sample that one thread is working on, as read from an `ActivityBoard`."""

    serial: int
    """Changes whenever the thread starts or ends a stage."""
    thread: int
    stage: str
    sample: str
    """Empty for work that is on no sample."""
    stack: str
    """Empty until the work has lasted a while, and for as long as the GIL is held."""


def _text(padded: bytes) -> str:
    return os.fsdecode(padded.rstrip(b"\0"))


class ActivityBoard:
    """Shared memory in which one process records what each of its busy threads is working on."""

    def __init__(self, descriptor: int) -> None:
        """Takes over `descriptor`, which may be that of an empty file."""
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        if not os.fstat(descriptor).st_size:
            self.file.truncate((1 + _SLOTS) * _SLOT_BYTES)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        self.memory = mmap.mmap(descriptor, (1 + _SLOTS) * _SLOT_BYTES)

    @classmethod
    def new(cls, limit_s: float | None = None) -> "ActivityBoard":
        board = cls(create_memory_file(b"ppa-activity"))
        _HEADER.pack_into(board.memory, 0, 0, limit_s or 0)
        return board

    @property
    def heartbeat(self) -> int:
        """A number that keeps changing for as long as the process can run Python."""
        return int(_HEADER.unpack_from(self.memory)[0])

    @property
    def limit_s(self) -> float | None:
        """The parent's limit for a stage, which a worker applies to workers of its own."""
        return _HEADER.unpack_from(self.memory)[1] or None

    def entries(self) -> Iterator[ActivityRecord]:
        (used,) = _COUNT.unpack_from(self.memory, _HEADER.size)
        for offset in range(_SLOT_BYTES, used + 1, _SLOT_BYTES):
            serial, thread, stage, sample = _RECORD.unpack_from(self.memory, offset)
            of_serial, stack = _STACK.unpack_from(self.memory, offset + _RECORD.size)
            if serial:
                stack = stack if of_serial == serial else b""
                yield ActivityRecord(serial, thread, *map(_text, (stage, sample, stack)))

    def close(self) -> None:
        self.memory.close()
        self.file.close()


class _ActivityRegistry:
    """This process's `ActivityBoard`, and the `ThreadActivity` that holds each of its slots."""

    def __init__(self) -> None:
        self.board: ActivityBoard | None = None
        self.has_parent = False
        self.lock, self.local = threading.RLock(), threading.local()
        self.activities: dict[int, ThreadActivity] = {}


_registry = _ActivityRegistry()
os.register_at_fork(after_in_child=_registry.__init__)  # type: ignore[misc]


def own_board() -> ActivityBoard:
    with _registry.lock:
        _registry.board = _registry.board or ActivityBoard.new()
        return _registry.board


def board_watched_by_parent() -> ActivityBoard | None:
    """This process's board if it is a worker, whose parent watches it. Otherwise None."""
    return _registry.board if _registry.has_parent else None


def report_to(board: ActivityBoard) -> None:
    """Make this worker process write to the board that its parent gave it."""
    _registry.board, _registry.has_parent = board, True
    faulthandler.register(STACK_SIGNAL, board.file, all_threads=False)


def refresh_board() -> None:
    """Bring the board up to date. Some thread calls this a few times a second."""
    board = own_board()
    _COUNT.pack_into(board.memory, 0, time.monotonic_ns())
    with _registry.lock:
        for activity in list(_registry.activities.values()):
            activity.refresh()


def _frame_of(thread: int) -> FrameType | None:
    """Where a thread is. In Python 3.11, collecting garbage meanwhile can deadlock the process."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if collects:
            gc.enable()


def _is_compiling(thread: int) -> bool:
    """Whether the thread is in Numba's compiler, which on a busy machine may take minutes."""
    frame = _frame_of(thread)
    frames = (it for it, _ in traceback.walk_stack(frame)) if frame else ()
    return any(it.f_globals.get("__name__") == "numba.core.dispatcher" for it in frames)


def _stack_of(thread: int) -> str:
    """A thread's stack as text, from the user's outermost frame if there is one."""
    frame = _frame_of(thread)
    frames = list(traceback.extract_stack(frame, MAX_STACK_FRAMES)) if frame else []
    ours = [place for place, it in enumerate(frames) if it.filename.startswith(PACKAGE_DIR)]
    theirs = frames[ours[-1] + 1 :] if ours else frames
    return "".join(traceback.format_list(theirs or frames[-3:])).rstrip()


class ThreadActivity:
    """Tells the watchdog which stage and sample a thread is at, for the length of a `with` block.

    Set `place` to the index in `rows` of the sample that the next stages get. Only a user's stage
    is recorded as it starts. ppa's own release the GIL, so `refresh_board` finds them.
    """

    def __init__(self, sample_index: "SampleIndex | None", rows: Any) -> None:
        self._sample_index, self._rows = sample_index, rows
        self.place: int | None = None
        self._stage, self._serial, self._written, self._seen = "", time.monotonic_ns(), False, 0
        self._cached_name: tuple[int | None, bytes] = (None, b"")
        self._memory: mmap.mmap | None = None

    def __enter__(self) -> "ThreadActivity":
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()
        self._outer, _registry.local.activity = current_activity(), self
        with _registry.lock:
            offsets = itertools.count(_SLOT_BYTES, _SLOT_BYTES)
            self._offset = next(it for it in offsets if it not in _registry.activities)
            if self._offset <= _SLOTS * _SLOT_BYTES:
                _registry.activities[self._offset], self._memory = self, own_board().memory
                (used,) = _COUNT.unpack_from(self._memory, _HEADER.size)
                _COUNT.pack_into(self._memory, _HEADER.size, max(used, self._offset))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _registry.local.activity = self._outer
        with _registry.lock:
            if self._memory and _registry.activities.pop(self._offset, None):
                _COUNT.pack_into(self._memory, self._offset, 0)
        if isinstance(error, SystemExit) and self._stage:  # it would end training in silence
            where = "".join(traceback.format_tb(error.__traceback__, -1)).rstrip()
            what = ": ".join(filter(None, [os.fsdecode(self._sample()), self._stage]))
            raise Error(
                f"{what} called sys.exit({error.code!r}). Raise an error there instead.\n{where}"
            ) from None

    def enter(self, stage: str, is_users: bool) -> None:
        self._stage = stage
        self._serial += 1
        if is_users:
            self._write()

    def leave(self) -> None:
        self._stage = ""
        self._serial += 1
        if self._written and self._memory:
            self._written = False
            _COUNT.pack_into(self._memory, self._offset, 0)

    def refresh(self) -> None:
        """Records the stack of work that has lasted since the last call, from another thread."""
        serial, self._seen = self._seen, self._serial
        if serial == self._seen and self._memory:
            if _is_compiling(self._thread):
                self._serial += 1  # which restarts the watchdog's clock
            self._write()
            stack = os.fsencode(_stack_of(self._thread))[_COUNT.size - _STACK.size :]
            _STACK.pack_into(self._memory, self._offset + _RECORD.size, serial, stack)

    def _sample(self) -> bytes:
        place = self.place if self._stage else None
        if place is None and len(self._rows) > 1:
            return self._name(0) + b" or one of %d others" % (len(self._rows) - 1)
        return self._name(place or 0)

    def _name(self, place: int) -> bytes:
        if self._sample_index is None or place >= len(self._rows):
            return b""
        if (cached := self._cached_name)[0] != place:
            root, key = self._sample_index.root, self._sample_index.catalog.key(self._rows[place])
            cached = self._cached_name = place, os.fsencode(os.path.join(root, key))
        return cached[1]

    def _write(self) -> None:
        if self._memory:
            what = self._serial, self._native_id, self._stage.encode(), self._sample()
            _RECORD.pack_into(self._memory, self._offset, *what)
            self._written = True


_UNWATCHED = ThreadActivity(None, ())


def current_activity() -> ThreadActivity:
    return getattr(_registry.local, "activity", _UNWATCHED)
