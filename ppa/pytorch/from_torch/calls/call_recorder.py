"""Reads a dataset's items with stand-ins for its transforms, which note how they are called."""

import contextlib
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.from_torch.calls.call_graph import Call
from ppa.pytorch.from_torch.calls.call_watch import Callee
from ppa.pytorch.from_torch.calls.continuation import Position
from ppa.pytorch.from_torch.calls.object_paths import with_object_at
from ppa.pytorch.from_torch.calls.suspension import Caller, callers_of
from ppa.pytorch.from_torch.deferred_decoding import PendingImage
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.untransformed import PendingResult


class _Stop(BaseException):
    """Ends the reading of an item from inside a stand-in. `except Exception` lets it pass."""


@dataclass
class Recording:
    """What reading one item has shown so far."""

    outside: types.FrameType
    calls: list[Call] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    """The distinct arguments that are no results of earlier calls."""
    results: list[PendingResult] = field(default_factory=list)
    made: list[tuple[Caller, Any]] = field(default_factory=list)
    """For each call, who made it and what it returned."""
    item: Any = None
    stopped: Any = None
    """What was saved of the stack, if the item was stopped at its last call."""

    @property
    def has_used_results(self) -> bool:
        """Whether the dataset has done more with a result than pass it on."""
        return any(result._was_used for result in self.results)

    def results_by_position(self) -> dict[Position, list[Any]]:
        """Those of the calls that the function which made the last call has made."""
        results = defaultdict(list)
        for (frame, position), result in self.made:
            if frame is self.made[-1][0].frame:
                results[position].append(result)
        return dict(results)

    def number_of(self, value: Any, merges: bool) -> int:
        """An argument's number, as in `Call.inputs`. With `merges`, equal ones are the same."""
        if isinstance(value, PendingResult):
            return value._number
        equal = (n for n, it in enumerate(self.inputs) if merges and _is_same(it, value))
        if (number := next(equal, len(self.inputs))) == len(self.inputs):
            self.inputs.append(value)
            if issubclass(type(value), Image.Image):
                value.load()  # the dataset may close its file before the transform has run
        return ~number


def _is_same(one: Any, other: Any) -> bool:
    """Whether two inputs are equal, as when a dataset reads one image anew for each view."""
    if type(one) is PendingImage or type(other) is PendingImage:
        return type(one) is type(other) and one.ppa_recipe() == other.ppa_recipe()
    return one is other or first_difference(one, other) is None


class CallRecorder:
    """A copy of a dataset whose transforms only note their calls, and return `PendingResult`s."""

    def __init__(self, dataset: Any, callees: Sequence[Callee], count: int, paired: bool) -> None:
        """An item makes `count` calls. If `paired`, a call gives a result for each argument."""
        for number, paths in enumerate(callees):
            for path in paths:
                dataset = with_object_at(dataset, path, functools.partial(self._call, number))
        self.dataset, self._count, self._paired = dataset, count, paired
        self.originals: Sequence[Any] = ()
        """If given, they take any further calls, or a dataset that retries might never end."""
        self._now: tuple[Recording, Any, bool] | None = None

    def _call(self, callee: int, /, *values: Any, **named: Any) -> Any:
        assert self._now is not None
        (recording, at_last, merges), arguments = self._now, (*values, *named.values())
        if self.originals and len(recording.calls) >= self._count:
            recording.calls.append(Call(callee, (), ()))
            return self.originals[callee](*values, **named)
        inputs = tuple(recording.number_of(it, merges and len(arguments) == 1) for it in arguments)
        recording.calls.append(Call(callee, tuple(named), inputs))
        first, count = len(recording.results), len(arguments) if self._paired else 1
        recording.results += (made := [PendingResult(None, first + n) for n in range(count)])
        is_dict = named and self._paired
        result = dict(zip(named, made, strict=True)) if is_dict else unchanged(*made)
        if at_last:
            callers = callers_of(sys._getframe(1), recording.outside)
            recording.made.append((callers[0], result))
            if len(recording.calls) == self._count:
                if not recording.has_used_results:
                    results = recording.results_by_position()
                    recording.stopped = at_last(callers, results, recording.inputs)
                raise _Stop
        return result

    def read(self, index: int, at_last: Any = None, merges: bool = True) -> Recording:
        """Reads an item; or with `at_last`, as far as the last call, where that gets the stack."""
        recording = Recording(sys._getframe())
        self._now = recording, at_last, merges
        try:
            with contextlib.suppress(_Stop):
                recording.item = self.dataset[index]
                if recording.has_used_results:
                    recording.calls.clear()
        except (TypeError, AttributeError):
            if not recording.calls:
                raise
            recording.calls.clear()  # it does more with a result, which makes it unlike the others
        finally:
            self._now = None
            del recording.outside, recording.made
        return recording
