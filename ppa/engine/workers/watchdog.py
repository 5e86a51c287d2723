"""Names a stage that is stuck, with its sample and its stack.

A parent watches its worker processes, and the thread that waits for worker threads watches those.
Slow can't be told from stuck, so training and building only warn. `time_limit` makes it an error.
"""

import contextlib
import contextvars
import faulthandler
import logging
import math
import os
import select
import signal
import subprocess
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
_FROZEN_S = 3.0
"""A process that runs no Python for this long after Ctrl-C is taken to be unable to."""

_limit_s = contextvars.ContextVar[float | None]("limit_s", default=None)


class StuckStageError(Error):
    """A stage has spent longer on one sample than its time limit allows."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Within this, workers that spend longer on one stage of one sample are given up."""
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
    """Watches the board of one process, each time that `check` is called."""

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
            if (
                int(age_s / WARN_AFTER_S).bit_length()
                > int((was_s or 0) / WARN_AFTER_S).bit_length()
            ):
                said = self._describe(entry, f"has been running for {age_s:.0f} s. Still waiting.")
                logging.getLogger("ppa").warning("%s", said)

    def slowest(self, at_least_s: float = 1.0) -> str:
        """The work that has lasted longest, in words, or nothing if none has lasted that long."""
        aged = [(self._ages_s.get(it[:2], 0), it) for it in self._board.entries()]
        if not aged or (oldest := max(aged))[0] < at_least_s:
            return ""
        return self._describe(oldest[1], f"had been running for {oldest[0]:.0f} s.")

    def _describe(self, entry: ActivityRecord, predicate: str) -> str:
        stack = entry.stack or self._signalled_stack(entry.thread)
        return escape_unprintable(f"{sample_and_stage(entry)} {predicate}\n{stack}".rstrip())

    def _signalled_stack(self, thread: int) -> str:
        """It needs no GIL. Linux gives a signal that is sent to a thread's id to that thread."""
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


@contextlib.contextmanager
def watch_this_thread() -> Iterator[None]:
    """`start_watching`, for the length of a block."""
    stop = start_watching()
    try:
        yield
    finally:
        stop()


def sample_and_stage(entry: ActivityRecord) -> str:
    """The sample and the stage."""
    if not entry.sample:
        return entry.stage
    return f"{entry.sample}: {entry.stage or 'reading or decoding'}"


def escape_unprintable(text: str) -> str:
    """A file's name may hold control characters, or bytes that are not text."""
    return "".join(it if it.isprintable() or it == "\n" else ascii(it)[1:-1] for it in text)


class _GilGuard:
    """A small process that watches this one while users' stages run on its threads.

    If one of them never lets go of the GIL, only another process can name it, or act on Ctrl-C.
    """

    def __init__(self) -> None:
        self._users, self._lock = 0, threading.RLock()
        self._signals: list[int] = []

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._start(activity.own_board())

    def _start(self, board: ActivityBoard) -> None:
        package_parent = os.path.dirname(os.path.dirname(activity.PACKAGE_DIR))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # which it inherits
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-SPm", __name__, str(board.file.fileno()), str(os.getpid())],
                env={**os.environ, "PYTHONPATH": package_parent},
                pass_fds=[board.file.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
            faulthandler.register(STACK_SIGNAL, board.file, all_threads=False, chain=True)
            self._signals = [STACK_SIGNAL]
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                pipe = self._process.stdin
                assert pipe is not None
                faulthandler.register(signal.SIGINT, pipe, all_threads=False, chain=True)
                self._signals.append(signal.SIGINT)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._signals:
                while self._signals:
                    faulthandler.unregister(self._signals.pop())
                with self._process:
                    self._process.kill()

    def forget(self) -> None:
        """In a fork, whose signals are not its parent's."""
        for number in self._signals:
            faulthandler.unregister(number)
        self._users, self._lock, self._signals = 0, threading.RLock(), []


gil_guard = _GilGuard()
os.register_at_fork(after_in_child=gil_guard.forget)


def _is_computing(pid: int) -> bool:
    """Whether its main thread is. Then that may hold the GIL, and will see Ctrl-C in the end."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[0] == b"R"
    return False


def _guard_parent(board: ActivityBoard, parent: int) -> None:
    """The guard's whole life. Anything on standard input means that its parent got Ctrl-C."""
    beat, frozen_s, interrupted = -1, 0.0, False
    while os.getppid() == parent:
        if (latest := board.heartbeat) != beat:
            interrupted = False
            beat, frozen_s, watchdog = latest, 0.0, Watchdog(board, parent, current_limit_s())
        if select.select([0], [], [], CHECK_EVERY_S / 2)[0]:
            if not os.read(0, 2**16):
                return
            interrupted, frozen_s = True, 0.0
            continue
        frozen_s += CHECK_EVERY_S / 2
        try:
            watchdog.check()
            unheard = interrupted and frozen_s > _FROZEN_S and not _is_computing(parent)
            stuck = watchdog.slowest() if unheard else ""
        except StuckStageError as error:
            stuck = str(error)
        if stuck:
            print(f"{stuck}\nIt holds the GIL, so the process is killed.", file=sys.stderr)
            os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    _guard_parent(ActivityBoard(int(sys.argv[1])), int(sys.argv[2]))
