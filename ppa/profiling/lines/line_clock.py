"""Times each statement of the user's functions, without tracing them.

Tracing slows Python code several times over, and native code not at all. A sampling signal is
handled only at the next call, so an array's arithmetic would be charged to a later line. Instead
the functions are compiled again with a reading of the clock before each statement. A loop of many
turns, or a function that is called as often, gets none inside it, and counts as one line.
"""

import ast
import builtins
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from ppa.profiling.lines.observation import Line, LineObserver, tracing
from ppa.profiling.lines.source import FunctionSource, compile_functions, last_line, with_attribute

MOST_VISITS = 100
"""A loop of more turns than this, or a function of more calls, is not timed inside."""
_CLOCK = "__ppa_line_clock__"


class LineClock:
    """Charges the time that passes to the line that is running. A `with` block is one call."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now, self._since = now, 0.0
        self._running: Line | None = None
        self._callers: list[Line | None] = []
        self._timed: list[Line] = []
        self._seconds = defaultdict[Line | None, float](float)

    def totals(self) -> dict[Line | None, float]:
        """The seconds of each line. None has the time outside the user's lines."""
        return dict(self._seconds)

    def _switch(self, line: Line | None) -> None:
        now = self._now()
        self._seconds[self._running] += now - self._since
        self._running, self._since = line, now

    def tick(self, number: int) -> None:
        self._switch(self._timed[number])

    def __enter__(self) -> None:
        self._callers.append(self._running)

    def __exit__(self, *_: object) -> None:
        self._switch(self._callers.pop())

    def time(self, read: Callable[[], object]) -> None:
        self._since = self._now()
        with self:
            read()

    @contextlib.contextmanager
    def compiled_into(
        self, sources: Sequence[FunctionSource], seen: LineObserver
    ) -> Iterator[None]:
        """Have the functions read this clock for the length of a block."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(with_attribute(builtins, _CLOCK, self))
            for source in sources:
                code = source.function.__code__
                if seen.visits[code, 0] <= MOST_VISITS:
                    timed = self._with_readings(source, seen.visits)
                    undo.enter_context(with_attribute(source.function, "__code__", timed))
            yield

    def _with_readings(self, source: FunctionSource, visits: Counter[Line]) -> CodeType:
        (module, function), code = source.parse(), source.function.__code__

        def parsed(text: str, place: ast.stmt) -> Any:
            (statement,) = ast.parse(text).body
            for node in ast.walk(statement):
                ast.copy_location(node, place)
            return statement

        def reading(statement: ast.stmt) -> Any:
            self._timed.append((code, statement.lineno))
            return parsed(f"{_CLOCK}.tick({len(self._timed) - 1})", statement)

        def has_few_turns(loop: ast.For | ast.While) -> bool:
            first = loop.body[0]
            turns = max(visits[code, it] for it in range(first.lineno, last_line(first) + 1))
            return 0 < turns <= MOST_VISITS

        def timed(block: list[ast.stmt]) -> list[ast.stmt]:
            for it in block:
                is_loop = isinstance(it, ast.For | ast.While)
                if isinstance(it, ast.If | ast.With | ast.Try) or (is_loop and has_few_turns(it)):  # type: ignore[arg-type]
                    for owner in (it, *getattr(it, "handlers", ())):
                        for name in ("body", "orelse", "finalbody"):
                            if inner := getattr(owner, name, None):
                                # What follows a block, such as a loop's next turn, is its header's.
                                setattr(owner, name, [*timed(inner), reading(it)])
            return [each for it in block for each in (reading(it), it)]

        call = parsed(f"with {_CLOCK}: pass", function.body[0])
        call.body, function.body = timed(function.body), [call]
        return compile_functions(module, code.co_filename)[code.co_name, code.co_firstlineno]


class TracingClock(LineClock):
    """A clock for code without source. It traces, and takes off what that adds, event by event."""

    def __init__(self, seen: LineObserver, now: Callable[[], float]) -> None:
        super().__init__(now)
        self._codes = {function.__code__ for function in seen.functions}
        self._untraced, self._events = LineClock(now), Counter[Line | None]()

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        self._events[self._running] += 1
        if frame.f_code not in self._codes:
            return None
        if event == "call":
            self.__enter__()
        elif event == "line":
            self._switch((frame.f_code, frame.f_lineno))
        elif event == "return":
            self.__exit__()
        return self._trace

    def time(self, read: Callable[[], object]) -> None:
        def traced() -> None:
            with tracing(self._trace):
                read()

        read()  # so that the next two find the same caches
        self._untraced.time(read)
        super().time(traced)

    def totals(self) -> dict[Line | None, float]:
        traced = super().totals()
        added_s = max(sum(traced.values()) - self._untraced.totals()[None], 0)
        each_s = added_s / self._events.total()
        return {line: max(it - each_s * self._events[line], 0) for line, it in traced.items()}
