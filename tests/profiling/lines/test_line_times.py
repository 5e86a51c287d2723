"""The time of each line of a dataset. The datasets here advance a clock of their own."""

import builtins
import linecache
import random
import sys
from pathlib import Path

import pytest

from ppa.profiling.lines.line_profile import LineProfiler

CODE = """\
import functools, random
import numpy as np

class Clock:
    now = readings = 0
    def __call__(self):
        self.readings += 1
        return self.now

clock = Clock()

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

def tiny(number):
    clock.now += 1
    return number

class Base:
    def __len__(self):
        return 12

    @staticmethod
    def __read(i):
        clock.now += 500  # in a helper
        return np.zeros(3)

    def __getitem__(self, i):
        return self.__read(i)

class Rows(Base):
    @logged
    def __getitem__(self, i):
        '''An item.'''
        row = super().__getitem__(i)
        clock.now += (
            40
        )
        for turn in range(3):
            clock.now += 10  # in a short loop
        for turn in range(2000):
            row[0] = tiny(turn)
        if i % 2:
            clock.now += 200  # for half of them
        try:
            raise KeyError(i)
        except KeyError:
            clock.now += 7
        return row + random.random()
"""
EXPECTED = {
    "for turn in range(2000):": 2000,
    "clock.now += 500  # in a helper": 500,
    "clock.now += 200  # for half of them": 100,
    "clock.now += 40": 40,
    "clock.now += 10  # in a short loop": 30,
    "clock.now += 7": 7,
}


def number_of(text):
    return next(n for n, line in enumerate(CODE.splitlines(), start=1) if text in line)


def from_file():
    Path("rows.py").write_text(CODE)
    return run_as(str(Path("rows.py").absolute()))


def run_as(file):
    exec(compile(CODE, file, "exec"), scope := {"__name__": "rows"})
    return scope


def in_a_cell():
    """As IPython does it: the file does not exist, and only `linecache` has its lines."""
    file = "/tmp/ipykernel_7/123.py"
    linecache.cache[file] = (len(CODE), None, CODE.splitlines(keepends=True), file)
    return run_as(file)


def times_of(scope):
    return LineProfiler(scope["Rows"](), seconds=60).time_lines(scope["clock"])


@pytest.fixture(autouse=True)
def _forget_sources():
    yield
    linecache.clearcache()


@pytest.mark.parametrize(("define", "label"), [(from_file, "rows.py"), (in_a_cell, "cell")])
def test_each_statement_gets_exactly_its_own_time(define, label):
    total, lines = times_of(define())
    assert {it.text: round(it.seconds) for it in lines if it.seconds} == EXPECTED
    assert total == sum(EXPECTED.values())
    assert (lines[1].file, lines[1].line) == (label, number_of("in a helper"))
    assert [it.text for it in lines if it.draws_first] == ["return row + random.random()"]


def test_a_long_loop_and_what_it_calls_run_untouched_and_untraced():
    scope = from_file()
    tiny, clock, tracers = scope["tiny"].__code__, scope["clock"], set()

    def now():
        tracers.add((sys.gettrace(), scope["tiny"].__code__))
        return clock()

    tracer = sys.gettrace()
    LineProfiler(scope["Rows"](), seconds=60).time_lines(now)
    assert tracers == {(tracer, tiny)}
    assert clock.readings < 12 * 40


@pytest.mark.parametrize("edited", [False, True])
def test_without_the_true_source_the_lines_have_numbers_and_no_text(edited, tmp_path):
    if edited:
        (tmp_path / "rows.py").write_text(CODE.replace("range(3)", "range(4)"))
    total, lines = times_of(run_as(str(tmp_path / "rows.py") if edited else "<stdin>"))
    assert total == sum(EXPECTED.values())
    half = number_of("for half")
    assert [(it.line, round(it.seconds), it.text) for it in lines if it.line == half] == [
        (half, 100, "")
    ]
    assert [it.line for it in lines if it.draws_first] == [number_of("random.random()")]


def test_the_users_process_is_left_as_it_was():
    scope = from_file()
    method = scope["Base"].__getitem__
    before = method.__code__, random.getstate(), sys.gettrace(), set(vars(builtins))
    times_of(scope)
    assert (method.__code__, random.getstate(), sys.gettrace(), set(vars(builtins))) == before
