"""Runs a divided stream's steps on a few samples, to see what they give and which are random."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from ppa.engine.random_generators import RandomGenerators
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.probe import copy_item, temporary_seed
from ppa.pytorch.from_torch.streams import held_transform
from ppa.pytorch.from_torch.streams.encoded import EncodedStream, StreamDecoding
from ppa.pytorch.from_torch.streams.held_transform import BeforeTransform, HeldTransform
from ppa.pytorch.from_torch.streams.steps import (
    DividedStream,
    EachValue,
    SampleStep,
    keys_of,
    run_steps,
)

PROBED_SAMPLES = 16
_MOST_FIELDS = 64
"""A sample with more values, such as a list of tokens, is one field."""

Choice = HeldTransform | tuple[Any, ...] | None
"""How a step is divided further: by its transform, into its values' keys, or not at all."""


@dataclass(frozen=True)
class SampleOutline:
    """What all the samples at one place have in common."""

    kind: type | None
    """dict, tuple or list, if they have the same keys."""
    keys: tuple[Any, ...]
    classes: tuple[type, ...]
    """Of their values, or with no keys, their own."""

    @classmethod
    def of(cls, items: Sequence[Any]) -> "SampleOutline":
        first, keys = items[0], keys_of(items[0]) or ()
        alike = all(type(it) is type(first) and keys_of(it) == keys for it in items)
        if not alike or not 0 < len(keys) <= _MOST_FIELDS:
            return cls(None, (), (_importable_class(first),))
        return cls(type(first), keys, tuple(_importable_class(first[key]) for key in keys))


def _importable_class(value: Any) -> type:
    if isinstance(value, Image.Image):
        return Image.Image
    is_known = type(value).__module__.partition(".")[0] in ("torch", "torchvision")
    return type(value) if is_known else object


@dataclass
class Observation:
    """What running the steps showed, as plain data. Places count the divided steps."""

    choices: list[Choice] = field(default_factory=list)
    """For each of the division's steps."""
    outlines: list[SampleOutline] = field(default_factory=list)
    """Before each step, and after the last."""
    fixed: int = 0
    """How many of the first steps are not random."""
    dropping: set[int] = field(default_factory=set)


def _single_transforms(step: SampleStep) -> list[SampleStep]:
    """A step on one value for each transform in its `Compose`."""
    if step.key is None:
        return [step]
    inner = step.call.transform if isinstance(step.call, Keyworded) else step.call
    members = flatten_transforms(inner)
    if isinstance(step.call, Keyworded):
        members = [replace(step.call, transform=it) for it in members]
    return [step] if len(members) == 1 else [replace(step, call=it, name="") for it in members]


def divided(step: SampleStep | EachValue, choice: Choice) -> list[SampleStep]:
    """The steps that one becomes."""
    if isinstance(step, EachValue):
        return [SampleStep(step, step.step.name)] if choice is None else step.on(choice)
    if not isinstance(choice, HeldTransform):
        return _single_transforms(step)
    call: Any = step.call
    deferring = replace(call, function=held_transform.deferring(call.function, choice.name))
    after = replace(choice.step(call.function), handler=step.handler)
    return [replace(step, call=BeforeTransform(deferring, choice.key)), *_single_transforms(after)]


def with_transform_out(
    division: DividedStream, held: HeldTransform, decoding: StreamDecoding | None = None
) -> DividedStream:
    """A stream that is one piece of code, divided into that and the transform that it holds."""
    deferring = held_transform.deferring(division.raw, held.name)
    raw, step = held_transform.UntransformedStream(deferring, held.key), held.step(division.raw)
    if decoding is None:
        return replace(division, raw=raw, steps=(step,))
    raw = EncodedStream(deferring, held.key, decoding)
    return replace(division, raw=raw, steps=(decoding.step(held.key), step))


class StepObserver:
    """Follows a few samples through a division's steps. It runs the user's code."""

    def __init__(
        self, division: DividedStream, raw: Iterable[Any], generators: RandomGenerators
    ) -> None:
        self._generators, self.found = generators, Observation()
        self.items = [self._first_samples(division, raw)]
        """The samples before each step, and after the last."""
        for step in division.steps:
            self.found.choices.append(choice := self._choose(step))
            for each in divided(step, choice):
                self._follow(each)
        self.found.outlines = list(map(SampleOutline.of, self.items))

    def _first_samples(self, division: DividedStream, raw: Iterable[Any]) -> list[Any]:
        """Enough raw samples for some to pass every filter, with a few that don't."""
        passing, dropped = list[Any](), list[Any]()
        for item in map(copy_item, raw):
            with self._generators.borrowed():
                self._generators.seed(len(passing) + len(dropped))
                passes = (
                    run_steps(division.steps, copy_item(item)) is not None or not division.steps
                )
            (passing if passes else dropped).append(item)
            del dropped[PROBED_SAMPLES:]
            if len(passing) == PROBED_SAMPLES:
                break
        return passing + dropped

    def _run(self, call: Callable[[Any], Any], seed: int = 0) -> tuple[list[Any], bool]:
        """What it makes of the latest samples, and whether it used a generator."""
        with temporary_seed(self._generators, seed):
            before = self._generators.snapshot()
            made = [call(copy.deepcopy(item)) for item in self.items[-1]]
            return made, self._generators.drawn_from(before) is not None

    def _choose(self, step: SampleStep | EachValue) -> Choice:
        items = self.items[-1]
        if isinstance(step, EachValue):
            chosen = {tuple(k for k in keys_of(it) or () if step.applies_to(it[k])) for it in items}
            return chosen.pop() if len(chosen) == 1 and SampleOutline.of(items).kind else None
        call: Any = step.call
        if step.key is not None or step.is_filter or not hasattr(call, "function"):
            return None
        for name in held_transform.transform_names(call.function):
            with contextlib.suppress(Exception):  # it does more with the transform's result
                function = held_transform.deferring(call.function, name)
                made, has_drawn = self._run(replace(call, function=function))
                held = held_transform.locate(name, (it for it in made if it is not None))
                if held and held.key is not None and not has_drawn:  # it may seed the transform
                    return held
        return None

    def _follow(self, step: SampleStep) -> None:
        place, (made, has_drawn) = len(self.items) - 1, self._run(step)
        if self.found.fixed == place and not has_drawn:
            self.found.fixed += first_difference(self._run(step, seed=1)[0], made) is None
        kept = [item for item in made if item is not None]
        if step.is_filter or step.handler or len(kept) < len(made):
            self.found.dropping.add(place)
        self.items.append(kept)


def all_steps(division: DividedStream, seen: Observation) -> list[SampleStep]:
    pairs = zip(division.steps, seen.choices, strict=True)
    return list(itertools.chain.from_iterable(itertools.starmap(divided, pairs)))
