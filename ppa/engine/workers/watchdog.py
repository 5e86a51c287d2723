"""The watchdog, which reports a stuck stage with its sample and its stack.

A parent watches its worker processes, and the thread that waits for worker threads watches those.
Slow can't be told from stuck, so training and building only warn. `time_limit` makes it an error.
"""

import contextlib
import contextvars
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from ppa.engine.workers import activity
from ppa.engine.workers.activity import STACK_SIGNAL, ActivityBoard, ActivityRecord
from ppa.errors import Error, InputError

WARN_AFTER_S = 20.0
TRIAL_LIMIT_S = 40.0
"""The time limit for commands that only try a pipeline out."""
CHECK_EVERY_S = 0.2
TIMEOUT_VARIABLE = "PPA_STAGE_TIMEOUT"

_limit_s = contextvars.ContextVar[float | None]("limit_s", default=None)


class StuckStageError(Error):
    """A stage has spent longer on one sample than its time limit allows."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """In this block, a worker that spends longer on one stage of one sample is an error."""
    token = _limit_s.set(seconds)
    try:
        yield
    finally:
        _limit_s.reset(token)


def current_limit_s() -> float | None:
    if given := os.environ.get(TIMEOUT_VARIABLE):
        with contextlib.suppress(ValueError):
            if float(given) > 0:
                return float(given)
        raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {given!r}.")
    parents = activity.board_watched_by_parent()
    return _limit_s.get() or (parents.limit_s if parents else None)


class Watchdog:
    """Finds stuck stages in one process, by reading its `ActivityBoard` at each `check`."""

    def __init__(
        self, board: ActivityBoard, pid: int, limit_s: float | None, only_thread: int | None = None
    ) -> None:
        self._board, self._pid, self._limit_s = board, pid, limit_s or math.inf
        self._only_thread = only_thread
        self._checked = time.monotonic()
        self._ages_s: dict[tuple[int, int], float] = {}

    def check(self) -> None:
        """Warns at `WARN_AFTER_S` and each time that the wait has doubled. Raises at the limit."""
        now = time.monotonic()
        # A longer gap is time that the job spent suspended, or not waiting.
        passed_s, self._checked = min(now - self._checked, 1.0), now
        before, self._ages_s = self._ages_s, {}
        for entry in self._board.entries():
            if self._only_thread not in (None, entry.thread):
                continue
            was_s = before.get(entry[:2])
            age_s = self._ages_s[entry[:2]] = 0 if was_s is None else was_s + passed_s
            if age_s >= self._limit_s and entry.sample:  # starting may well take longer
                remedy = f"If it is only slow, set {TIMEOUT_VARIABLE} to more seconds."
                raise StuckStageError(
                    self._describe(entry, f"did not end in {age_s:.0f} s. {remedy}")
                )
            warned, due = (int(it / WARN_AFTER_S).bit_length() for it in (was_s or 0, age_s))
            if due > warned:
                said = self._describe(entry, f"has been running for {age_s:.0f} s. Still waiting.")
                logging.getLogger("ppa").warning("%s", said)

    def slowest(self) -> str:
        """Describes the work that has lasted longest. Empty if none has lasted a second."""
        aged = [(self._ages_s.get(it[:2], 0), it) for it in self._board.entries()]
        if not aged or (oldest := max(aged))[0] < 1:
            return ""
        return self._describe(oldest[1], f"had been running for {oldest[0]:.0f} s.")

    def _describe(self, entry: ActivityRecord, predicate: str) -> str:
        stack = entry.stack or self._signalled_stack(entry.thread)
        return escape_unprintable(f"{sample_and_stage(entry)} {predicate}\n{stack}".rstrip())

    def _signalled_stack(self, thread: int) -> str:
        """Gets a stack without the GIL. Linux gives a signal for a thread's id to that thread."""
        descriptor = self._board.file.fileno()
        start = os.fstat(descriptor).st_size
        with contextlib.suppress(ProcessLookupError):
            os.kill(thread if sys.platform == "linux" else self._pid, STACK_SIGNAL)
            time.sleep(2 * CHECK_EVERY_S)
        frames = os.pread(descriptor, 2**16, start).decode(errors="replace").splitlines()[1:]
        ours = (place for place, it in enumerate(frames) if activity.PACKAGE_DIR in it)
        return "\n".join(reversed(frames[: next(ours, None) or activity.MAX_STACK_FRAMES]))


def start_watching() -> Callable[[], None]:
    """Warn of a stage that is stuck on the calling thread, until the returned function is called.

    No limit can end a stage there.
    """
    if activity.board_watched_by_parent():  # a worker process is watched by its parent
        return lambda: None
    ended = threading.Event()
    watchdog = Watchdog(activity.own_board(), os.getpid(), None, threading.get_native_id())

    def watch() -> None:
        while not ended.wait(CHECK_EVERY_S):
            activity.refresh_board()
            watchdog.check()

    def stop() -> None:
        ended.set()
        if thread is not threading.current_thread():  # as when it collects an abandoned pass
            thread.join()

    (thread := threading.Thread(target=watch, name="ppa-watchdog", daemon=True)).start()
    return stop


def watch_this_thread() -> contextlib.ExitStack:
    """`start_watching`, for the length of a `with` block."""
    (block := contextlib.ExitStack()).callback(start_watching())
    return block


def sample_and_stage(entry: ActivityRecord) -> str:
    """Names the work for a message, as in `cat.jpg: resize`."""
    if not entry.sample:
        return entry.stage
    return f"{entry.sample}: {entry.stage or 'reading or decoding'}"


def escape_unprintable(text: str) -> str:
    """Escapes the control characters and stray bytes that a file's name may hold."""
    return "".join(it if it.isprintable() or it == "\n" else ascii(it)[1:-1] for it in text)
