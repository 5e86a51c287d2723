"""A helper process that reports a stage stuck holding the GIL, and acts on Ctrl-C meanwhile.

If a stage never releases the GIL, only another process can name it, or act on Ctrl-C.
"""

import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys
import threading

from ppa.engine.workers import activity
from ppa.engine.workers.activity import STACK_SIGNAL, ActivityBoard
from ppa.engine.workers.child_processes import python_environment, sigint_blocked
from ppa.engine.workers.watchdog import CHECK_EVERY_S, StuckStageError, Watchdog, current_limit_s

_FROZEN_S = 3.0
"""A process that runs no Python for this long after Ctrl-C is taken to be unable to."""


class _GilGuard:
    """Starts and stops the helper process that reports a stage stuck holding the GIL."""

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
        with sigint_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-SPm", __name__, str(board.file.fileno()), str(os.getpid())],
                env=python_environment(package_parent),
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

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._signals:
                while self._signals:
                    faulthandler.unregister(self._signals.pop())
                with self._process:
                    self._process.kill()

    def forget(self) -> None:
        """Resets it in a forked child, whose signals must not reach its parent's helper."""
        for number in self._signals:
            faulthandler.unregister(number)
        self._users, self._lock, self._signals = 0, threading.RLock(), []


gil_guard = _GilGuard()
os.register_at_fork(after_in_child=gil_guard.forget)


def _is_computing(pid: int) -> bool:
    """Whether its main thread is running. That may hold the GIL, but sees Ctrl-C in the end."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[0] == b"R"
    return False


def _guard_parent(board: ActivityBoard, parent: int) -> None:
    """The helper's main loop. Anything on standard input means that its parent got Ctrl-C."""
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
