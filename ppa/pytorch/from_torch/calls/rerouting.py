"""Presents any dataset that calls transforms as a plain one, with one attribute `transform`.

The search for a layout knows only datasets that return that attribute's results as they are. Others
keep their transforms under any name or deep inside, call several, or do more to the results.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ppa.pytorch.from_torch.adapters import run_chain
from ppa.pytorch.from_torch.calls.call_graph import (
    Call,
    PerValueTransform,
    ViewBranches,
    WithArguments,
    chains_of,
    joined_transform,
)
from ppa.pytorch.from_torch.calls.call_recorder import CallRecorder, Recording
from ppa.pytorch.from_torch.calls.call_watch import Callee, WatchedCall, call_groups, watch_calls
from ppa.pytorch.from_torch.calls.object_paths import callable_at
from ppa.pytorch.from_torch.calls.suspension import (
    Resumption,
    SuspendedFunction,
    SuspensionPoint,
    plan_suspension,
)
from ppa.pytorch.from_torch.probe import DatasetProbe, temporary_seed
from ppa.pytorch.from_torch.untransformed import PendingResult, unsplittable
from ppa.pytorch.item_structure import container_keys, sequence_like
from ppa.store.values import serialize_value


@dataclass(frozen=True)
class Rerouting:
    """How a dataset calls its transforms, as plain data."""

    callees: tuple[Callee, ...]
    calls: tuple[Call, ...]
    paired: bool
    """Whether each call gives a result for each argument, and not just one of any kind."""
    outputs: tuple[int, ...]
    """The results that the dataset goes on to use."""
    suspension: tuple[SuspendedFunction, ...] = ()
    """Where the dataset is stopped, if it does more with those than put them in its item."""
    results: Any = None
    """Then, what it goes on with there: containers with the number of each result."""

    @property
    def output_names(self) -> list[str]:
        """The fields of a suspended item that hold the results."""
        keywords = self.calls[0].keywords if len(self.calls) == 1 and self.paired else ()
        plain = [f"input_{number}" for number in range(2, len(self.outputs) + 1)]
        return [keywords[it] for it in self.outputs] if keywords else ["input", *plain]


def _with_results(value: Any, result_for: Callable[[Any], Any], kind: type = PendingResult) -> Any:
    """A copy of nested containers, with something else in place of each `PendingResult`."""
    if type(value) is kind:
        return result_for(value)
    keys = container_keys(value) or ()
    parts = {key: _with_results(value[key], result_for, kind) for key in keys}
    if all(part is value[key] for key, part in parts.items()):
        return value
    if not isinstance(value, Mapping):
        return sequence_like(value, list(parts.values()))
    assert isinstance(value, MutableMapping)
    (other := copy.copy(value)).update(parts)
    return other


def _numbers_in(value: Any) -> tuple[int, ...]:
    """The numbers of the `PendingResult`s in nested containers."""
    if type(value) is PendingResult:
        return (value._number,)
    parts = (value[key] for key in container_keys(value) or ())
    return tuple(sorted({number for part in parts for number in _numbers_in(part)}))


class Rerouted:
    """A dataset that passes another's inputs to its own `transform`, and returns the results.

    Its items are the other's. With a suspension they are dicts of the results and of the variables
    that the rest of the other's code needs, from which `ItemFinisher` makes the other's items.
    """

    def __init__(self, dataset: Any, rerouting: Rerouting) -> None:
        calls, self._rerouting = rerouting.calls, rerouting
        callees = [callable_at(dataset, paths[0]) for paths in rerouting.callees]
        if not rerouting.paired:
            self.transform: Any = WithArguments(callees[0], calls[0].keywords)
        elif len(calls) == 1:
            (self.transform,) = callees
        else:
            self.transform = joined_transform(callees, calls, rerouting.outputs)
        self._kind = type(self.transform) if len(calls) > 1 else None
        self._recorder = CallRecorder(dataset, rerouting.callees, len(calls), rerouting.paired)
        self.dataset, self.classes = self._recorder.dataset, getattr(dataset, "classes", ())

    def __len__(self) -> int:
        return len(self.dataset)

    def _transformed(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results, by `Rerouting.outputs`. `transform` may be a stand-in."""
        outputs, keywords = self._rerouting.outputs, self._rerouting.calls[0].keywords
        if not self._rerouting.paired:
            return [self.transform(tuple(inputs))]
        if self._kind is list:
            return [run_chain(self.transform, *inputs)]
        if self._kind is ViewBranches and not isinstance(self.transform, ViewBranches):
            return [self.transform(*inputs) for _ in outputs]
        if self._kind in (ViewBranches, PerValueTransform) or (len(inputs) > 1 and not keywords):
            results: Sequence[Any] = self.transform(*inputs)
            return results if self._kind else [results[it] for it in outputs]
        if not keywords:
            return [self.transform(*inputs)]
        named = self.transform(**dict(zip(keywords, inputs, strict=True)))
        return [named[keywords[it]] for it in outputs]

    def __getitem__(self, index: int) -> Any:
        plan = self._rerouting
        save = SuspensionPoint(self.dataset, plan.suspension).save if plan.suspension else None
        recording = self._recorder.read(index, save, merges=self._kind is not PerValueTransform)
        used = recording.stopped if plan.suspension else recording.item
        if (tuple(recording.calls), _numbers_in(used)) != (plan.calls, plan.outputs):
            raise unsplittable(index, "uses its transforms otherwise than those that were tried")
        results = dict(zip(plan.outputs, self._transformed(recording.inputs), strict=True))
        if not plan.suspension:
            return _with_results(used, lambda it: results[it._number])
        if _numbered(used) != plan.results:
            raise unsplittable(index, "keeps its results otherwise than those that were tried")
        saved = {name: it for name, it in used[1].items() if name not in plan.results[1]}
        return dict(zip(plan.output_names, results.values(), strict=True)) | saved


def _numbered(stopped: Any) -> Any:
    """A suspended item's results, and its variables that hold some, with their numbers for them."""
    results, saved = stopped
    holding = {name: it for name, it in saved.items() if _numbers_in(it)}
    return _with_results([results, holding], lambda it: _Numbered(it._number))


@dataclass(frozen=True)
class _Numbered:
    number: int


@dataclass(frozen=True)
class ItemFinisher:
    """Makes a dataset's own item of the one that a suspended `Rerouted` gives."""

    resume: Resumption
    results: Any
    names: Mapping[int, str]

    @classmethod
    def of(cls, dataset: Any, plan: Rerouting) -> "ItemFinisher":
        names = dict(zip(plan.outputs, plan.output_names, strict=True))
        return cls(Resumption.of(dataset, plan.suspension), plan.results, names)

    def __call__(self, item: Mapping[str, Any]) -> Any:
        outline = copy.deepcopy(self.results)
        results, holding = _with_results(outline, lambda it: item[self.names[it.number]], _Numbered)
        return self.resume(results, {**item, **holding})


def _rerouting(
    recording: Recording, group: Sequence[WatchedCall], callees: tuple[Callee, ...], paired: bool
) -> Rerouting:
    """What a recording shows. Raises if the calls can't be made outside the dataset."""
    used = recording.stopped or recording.item
    rerouting = Rerouting(callees, tuple(recording.calls), paired, _numbers_in(used))
    if len(recording.calls) != len(group) or not rerouting.outputs:
        raise ValueError("it does not call the stand-ins as it called the transforms")
    if not paired:
        serialize_value(tuple(recording.inputs))  # storing those is all that there is to gain
    if len(recording.inputs) > 1 and len(group) > 1:  # they would then be one stage, unswapped
        chains = chains_of(rerouting.calls, rerouting.outputs)
        if not all(any(group[call].draws for call in chain[1:]) for chain in chains):
            raise ValueError("one of its inputs is only converted")
    return rerouting


def _trace(
    probe: DatasetProbe, group: Sequence[WatchedCall], paired: bool, suspends: bool
) -> Rerouting:
    callees = tuple(dict.fromkeys(call.callee for call in group))
    recorder = CallRecorder(probe.dataset, callees, len(group), paired)
    seed, index = probe.tries[0]
    recorder.originals = [callable_at(probe.dataset, paths[0]) for paths in callees]
    taken = {"index", "input", *(f"input_{number}" for number in range(2, 100))}
    plans = list[tuple[SuspendedFunction, ...]]()

    def plan_and_save(callers: Any, results: Any, inputs: Any) -> Any:
        keywords = {
            key for made in results.values() for it in made if type(it) is dict for key in it
        }
        positions = (*(it for it in results if it != callers[0].position), callers[0].position)
        plans.append(plan_suspension(recorder.dataset, callers, positions, taken | keywords))
        return SuspensionPoint(recorder.dataset, plans[0]).save(callers, results, inputs)

    with temporary_seed(probe.generators, seed):
        recording = recorder.read(index, plan_and_save if suspends else None)
    rerouting = _rerouting(recording, group, callees, paired)
    if not suspends:
        return rerouting
    return replace(rerouting, suspension=plans[0], results=_numbered(recording.stopped))


class _Attempt(NamedTuple):
    """The calls to reroute, and how."""

    group: Sequence[WatchedCall]
    paired: bool
    suspends: bool


def _attempts(groups: Sequence[Sequence[WatchedCall]]) -> list[_Attempt]:
    """The ways to try. Those with nothing drawn before the calls come first."""
    both = (False, True)
    attempts = [_Attempt(group, paired=True, suspends=it) for group in groups for it in both]
    # What is left is to stop at one call, and to leave any others to the code after it.
    firsts = {id(group[0]): group[:1] for group in groups}.values()
    attempts += [_Attempt(first, paired=True, suspends=True) for first in firsts]
    drawing = [first for first in firsts if first[0].draws]  # or whole items can be stored
    attempts += [_Attempt(first, paired=False, suspends=it) for first in drawing for it in both]
    return sorted(attempts, key=lambda it: it.group[0].drew_before)


def find_reroutings(probe: DatasetProbe) -> Iterator[Rerouting]:
    """The ways in which the probed dataset may be rerouted, the most promising first."""
    dataset, groups = probe.dataset, list[list[WatchedCall]]()
    with contextlib.suppress(Exception):
        groups = call_groups(watch_calls(probe))
    found = list[Rerouting]()
    for attempt in _attempts(groups):
        try:
            Rerouted(dataset, rerouting := _trace(probe, *attempt))
        except Exception:  # the dataset's own code has refused a stand-in, in whatever way
            continue
        if rerouting not in found:
            found.append(rerouting)
            yield rerouting
