"""Showing a command's progress on standard error."""

import contextlib
import time
from collections.abc import Iterator

from rich import progress as bars

from ppa.progress import Progress
from ppa.reporting.console import escape_controls, make_console, print_line
from ppa.units import format_time

_LOG_EVERY_S = 10.0


class _ConsoleProgress(Progress):
    """A progress bar on standard error, or an occasional line if that is not a terminal."""

    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self.bars = bars.Progress(
            bars.BarColumn(24),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,  # a thread that redraws would take CPU time from the trials
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self.bars.add_task("")
        self._timed, self._begun, self._drawn = False, 0.0, time.monotonic()

    def begin(self, task: str, total: float | None = None, *, timed: bool = False) -> None:
        self.bars.remove_task(self._task)
        self._task = self.bars.add_task(escape_controls(task), total=total)
        self._timed, self._begun = timed, time.monotonic()
        self._draw(at_once=True)

    def describe(self, task: str) -> None:
        self.bars.update(self._task, description=escape_controls(task))
        self._draw(at_once=True)

    def advance(self, amount: float) -> None:
        self.bars.advance(self._task, amount)
        self._draw(at_once=False)

    def note(self, message: str) -> None:
        print_line(self._console, message)

    def _draw(self, at_once: bool) -> None:
        now = time.monotonic()
        if self._timed:
            self.bars.update(self._task, completed=now - self._begun)
        if self._console.is_terminal and (at_once or now - self._drawn > 0.1):
            self.bars.refresh()
        elif now - self._drawn > _LOG_EVERY_S:
            task = self.bars.tasks[0]
            left_s = None if self._timed else task.time_remaining
            left = f", {format_time(left_s)} left" if left_s else ""
            print_line(self._console, f"{task.percentage:3.0f}%  {task.description}{left}")
        else:
            return
        self._drawn = now


@contextlib.contextmanager
def show_progress(quiet: bool) -> Iterator[Progress]:
    if quiet:
        yield Progress()
        return
    progress = _ConsoleProgress()
    with contextlib.nullcontext() if progress.bars.disable else progress.bars:
        yield progress
