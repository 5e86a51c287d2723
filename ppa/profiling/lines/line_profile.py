"""Reads some of a dataset's items, to time its lines and to try a change that lets it split."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppa.engine.inspection import digest_samples
from ppa.engine.random_generators import RandomGenerators
from ppa.profiling.lines.line_clock import LineClock, TracingClock
from ppa.profiling.lines.observation import Line, LineObserver, is_users
from ppa.profiling.lines.source import FunctionSource, file_label
from ppa.profiling.lines.split_change import SplitChange, suggest_change

TRACED_ITEMS, TIMED_ITEMS = 8, 200


@dataclass(frozen=True)
class LineTime:
    """One statement, and the time that it takes for a sample, without that of the user's others."""

    file: str
    line: int
    text: str
    """Empty if there is no source."""
    seconds: float
    draws_first: bool


class LineProfiler:
    """Times the lines behind a dataset's `__getitem__`. It leaves the generators as they were."""

    def __init__(
        self, dataset: Any, seconds: float, seed: int = 0, own_files: Collection[str] = ()
    ) -> None:
        """Each of its steps ends after about `seconds`, or else after one item."""
        self._dataset, self._seconds = dataset, seconds
        self._generators = RandomGenerators(dataset)
        count, chooser = len(dataset), np.random.default_rng(seed)
        self._indices = chooser.choice(count, min(count, TIMED_ITEMS), replace=False).tolist()
        self._seen = LineObserver(self._generators, own_files)
        self._each(lambda read: read(), 1)  # which imports, opens and compiles
        self._each(self._seen.observe, TRACED_ITEMS)
        self._sources = {it.__code__: FunctionSource.of(it) for it in self._seen.functions}

    def _each(self, use: Callable[[Callable[[], Any]], Any], most: int) -> list[Any]:
        """Give `use` a function that reads an item, for each of some, and collect its results."""
        results, deadline = list[Any](), time.monotonic() + self._seconds
        with self._generators.borrowed():
            for seed, index in enumerate(self._indices[:most]):
                self._generators.seed(seed)
                with contextlib.suppress(Exception):  # the profile names bad samples
                    results.append(use(functools.partial(operator.getitem, self._dataset, index)))
                if time.monotonic() > deadline:
                    break
        return results

    def time_lines(
        self, now: Callable[[], float] = time.perf_counter
    ) -> tuple[float, list[LineTime]]:
        """The seconds that a sample takes, and its lines, with the slowest first."""
        clock, sources = LineClock(now), [it for it in self._sources.values() if it]
        self._indices.reverse()  # to those that are in no cache of the dataset's yet
        if next(iter(self._sources.values()), None):  # that of the outermost function
            with clock.compiled_into(sources, self._seen):
                count = len(self._each(clock.time, TIMED_ITEMS))
        else:
            clock = TracingClock(self._seen, now)
            count = len(self._each(clock.time, TIMED_ITEMS))
        totals = clock.totals()
        first_draw = self._statement(self._seen.first_draw[-1]) if self._seen.first_draw else None
        seconds = {first_draw: 0.0} if first_draw else {}
        for line in filter(None, totals):
            at = self._statement(line)
            seconds[at] = seconds.get(at, 0) + totals[line] / count
        lines = [LineTime(*at, spent, at == first_draw) for at, spent in seconds.items()]
        return sum(totals.values()) / count, sorted(lines, key=lambda it: -it.seconds)

    def _statement(self, line: Line) -> tuple[str, int, str]:
        (code, number), source = line, self._sources[line[0]]
        return file_label(code), *(source.statement_at(number) if source else (number, ""))

    def changes(self) -> Iterator[SplitChange]:
        """The changes that left some items as they were, for the outermost method first."""

        def digest(read: Callable[[], Any]) -> str:
            try:
                return digest_samples([{"item": read()}])
            except Exception as error:
                return repr(error)

        for code, _ in self._seen.first_draw:
            if not is_users(code) or not (source := self._sources[code]):
                continue
            try:
                if not (change := suggest_change(source, self._seen)):
                    continue
                before = self._each(digest, TRACED_ITEMS)
                with change.applied():
                    after = self._each(digest, TRACED_ITEMS)
            except Exception:  # code that it misread, such as a call of `super()`
                continue
            if all(map(operator.eq, before, after)):
                yield change
