"""Globs, lists such as `{a,b}` and ranges such as `{000..127}`, matched one name at a time.

So a walk skips folders in which nothing can match, and no long range is ever expanded.
"""

import fnmatch
import glob
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ppa.errors import InputError

MAX_ALTERNATIVES = 10_000

_RANGE = re.compile(r"\{([0-9]{1,18})\.\.([0-9]{1,18})(?:\.\.([1-9][0-9]{0,17}))?\}")
_LETTERS = re.compile(r"\{([a-z]\.\.[a-z]|[A-Z]\.\.[A-Z])\}")
_LIST = re.compile(r"\{.*,.*\}")
_CLASS = re.compile(r"\[!?\]?[^\]/]*\]")
_DIGITS = re.compile(r"[0-9]{1,18}")

RangeNumbers = tuple[int, ...]
"""One for each range that has been matched."""
MatchStates = frozenset[tuple[int, RangeNumbers]]
"""Each way in which a path's first names match: how many segments they use up, and the numbers."""
MatchProgress = tuple[tuple[int, MatchStates], ...]
"""For a folder: the number and the states of each pattern that may match something in it."""


def is_pattern(text: str) -> bool:
    return glob.has_magic(text) or any(it.search(text) for it in (_RANGE, _LETTERS, _LIST))


def escape(name: str) -> str:
    """The pattern that matches only this name."""
    return glob.escape(name).replace("{", "[{]")


@dataclass(frozen=True)
class _NumberRange:
    """A range in a glob, such as `{000..127}`, and the width that its numbers are padded to."""

    numbers: range
    width: int

    @classmethod
    def of(cls, first: str, last: str, step: str | None) -> "_NumberRange":
        sign = 1 if int(first) <= int(last) else -1
        numbers = range(int(first), int(last) + sign, sign * int(step or 1))
        return cls(numbers, len(first if sign > 0 else last))

    def format(self, number: int) -> str:
        return str(number).zfill(self.width)


class _GlobSegment:
    """One path component of a glob, which may contain number ranges such as `{000..127}`."""

    def __init__(self, text: str) -> None:
        pieces = _RANGE.split(text)
        self.text, self.is_wild = text, glob.has_magic(text)
        self.ranges = [_NumberRange.of(*pieces[n : n + 3]) for n in range(1, len(pieces), 4)]
        self._globs = [re.compile(fnmatch.translate(it)).match for it in pieces[::4]]

    def matches(self, name: str, piece: int = 0) -> Iterator[RangeNumbers]:
        """The numbers of each way in which it matches the name."""
        if piece == len(self.ranges):
            if self._globs[piece](name):
                yield ()
            return
        span = self.ranges[piece]
        for start in range(len(name)):
            if (digits := _DIGITS.match(name, start)) and self._globs[piece](name[:start]):
                for stop in range(start + span.width, digits.end() + 1):
                    number = int(spelt := name[start:stop])
                    if number in span.numbers and span.format(number) == spelt:
                        yield from ((number, *it) for it in self.matches(name[stop:], piece + 1))


class GlobPattern:
    """One relative glob, with ranges but no `{a,b}` lists, matched a path's name at a time.

    If it ends in no wildcard, it may name whole folders.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        names = re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", text or "**").split("/")
        if any("**" in name and name != "**" for name in names):
            raise InputError(f"** has to start a name in {text}, as in train*/**/*.jpg.")
        self._segments = [_GlobSegment(name) for name in names if name]
        self.ranges = tuple(span for segment in self._segments for span in segment.ranges)
        self.is_wild = any(segment.is_wild for segment in self._segments)
        self._named = len(self._segments)
        if not self._segments or not self._segments[-1].is_wild:
            self._segments.append(_GlobSegment("**"))

    def _next(
        self, states: MatchStates, name: str, hidden: bool
    ) -> Iterator[tuple[int, RangeNumbers]]:
        for used, numbers in states:
            for place in range(used, len(self._segments)):
                segment = self._segments[place]
                if segment.text != "**":
                    if not (hidden and segment.is_wild):
                        yield from ((place + 1, numbers + it) for it in segment.matches(name))
                    break
                if not hidden:
                    yield from ((place, numbers), (place + 1, numbers))

    def inside(self, states: MatchStates, folder: str, hidden: bool) -> MatchStates:
        """The states within a folder; none if nothing there can match. Wildcards skip `hidden`."""
        following = self._next(states, folder, hidden)
        return frozenset(it for it in following if it[0] < len(self._segments))

    def file_matches(self, states: MatchStates, name: str, hidden: bool) -> list[RangeNumbers]:
        """The numbers of each way in which a file matches."""
        if not self.text:  # a whole folder, the usual case, needs no matching
            return [] if hidden else [()]
        return [it for used, it in self._next(states, name, hidden) if used >= self._named]

    def selects_by_name(self, key: str) -> bool:
        """Whether it says how this file's name ends, as `*.img` does, and `*` or a folder don't."""
        last = self._segments[self._named - 1]
        return last.text[-1] != "*" and any(True for _ in last.matches(key.rpartition("/")[2]))

    @property
    def count(self) -> int:
        """How many names `expansions` gives."""
        return math.prod(len(span.numbers) for span in self.ranges)

    def _combinations(self, first: int = 0) -> Iterator[RangeNumbers]:
        """`itertools.product` would make a list of each range."""
        if first == len(self.ranges):
            yield ()
            return
        for number in self.ranges[first].numbers:
            yield from ((number, *rest) for rest in self._combinations(first + 1))

    def _expand(self, numbers: RangeNumbers) -> str:
        digits = map(_NumberRange.format, self.ranges, numbers)
        return _RANGE.sub(lambda _: next(digits), self.text)

    def expansions(self) -> Iterator[str]:
        """Its text with each number of its ranges."""
        return map(self._expand, self._combinations())

    def missing(self, matched: set[RangeNumbers]) -> str | None:
        """The first expansion whose numbers are not among these."""
        return next((self._expand(it) for it in self._combinations() if it not in matched), None)


def _first_list(text: str) -> tuple[int, int, Iterable[str]] | None:
    """Where the first list starts and ends, and its choices."""
    plain = _CLASS.sub(lambda it: "_" * len(it[0]), text)
    for start in (place for place, mark in enumerate(plain) if mark == "{"):
        if letters := _LETTERS.match(plain, start):
            low, high = sorted((ord(letters[1][0]), ord(letters[1][-1])))
            return start, letters.end(), map(chr, range(low, high + 1))
        depth, cuts = 0, [start]
        for place, mark in enumerate(plain[start:], start):
            depth += {"{": 1, "}": -1}.get(mark, 0)
            if not depth or (mark == "," and depth == 1):
                cuts.append(place)
            if not depth:
                break
        if not depth and len(cuts) > 2:
            choices = [text[a + 1 : b].strip() for a, b in itertools.pairwise(cuts)]
            return start, cuts[-1] + 1, choices
    return None


def _alternatives(text: str) -> list[list[GlobPattern]]:
    """A pattern for each choice from the lists in `text`, in groups that must each match something.

    So both of `{train,extra}/*.jpg` must, but only one of `*.{jpg,png}`, which follows a wildcard.
    """
    groups: dict[str, list[GlobPattern]] = {}
    waiting, made = [(text, "")], 0
    while waiting:
        pattern, group = waiting.pop()
        if not (found := _first_list(pattern)):
            groups.setdefault(group or pattern, []).append(GlobPattern(pattern))
            if (made := made + 1) > MAX_ALTERNATIVES:
                raise InputError(
                    f"{text} has over {MAX_ALTERNATIVES:,} choices. Use a range or a wildcard."
                )
            continue
        start, end, choices = found
        if not group and glob.has_magic(pattern[:start]):
            group = pattern
        waiting += [(pattern[:start] + it + pattern[end:], group) for it in choices][::-1]
    return list(groups.values())


class GlobMatcher:
    """Matches files against a whole glob, and notes which of its choices have matched none."""

    def __init__(self, text: str) -> None:
        self.patterns: list[GlobPattern] = []
        self._matched: list[set[RangeNumbers]] = []
        for group in _alternatives(text):
            shared: dict[tuple[_NumberRange, ...], set[RangeNumbers]] = {}
            self.patterns += group
            self._matched += [shared.setdefault(it.ranges, set()) for it in group]
        self.start: MatchProgress = tuple(
            (n, frozenset({(0, ())})) for n in range(len(self.patterns))
        )

    def inside(self, progress: MatchProgress, folder: str, hidden: bool) -> MatchProgress:
        """The progress within a subfolder. It is empty if nothing there can match."""
        states = ((n, self.patterns[n].inside(it, folder, hidden)) for n, it in progress)
        return tuple(pair for pair in states if pair[1])

    def matches(
        self, progress: MatchProgress, name: str, hidden: bool
    ) -> list[tuple[int, RangeNumbers]]:
        """Each pattern that matches a file, with its numbers."""
        return [
            (n, numbers)
            for n, states in progress
            for numbers in self.patterns[n].file_matches(states, name, hidden)
        ]

    def record(self, matches: list[tuple[int, RangeNumbers]]) -> None:
        """Note that a file with these matches is part of the source."""
        for n, numbers in matches:
            self._matched[n].add(numbers)

    def missing(self) -> str | None:
        """The first choice of a list, or number of a range, that stands for no file."""
        gaps = (it.missing(found) for it, found in zip(self.patterns, self._matched, strict=True))
        return next(filter(None, gaps), None)
