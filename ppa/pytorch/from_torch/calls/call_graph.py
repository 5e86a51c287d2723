"""The calls that a dataset makes to its transforms, and one transform that stands for them all.

Stores' fingerprints hold the names of `PerValueTransform` and `WithArguments`, and of their fields.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppa.pytorch.from_torch.adapters import run_chain
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded

Chain = Sequence[Callable[[Any], Any]]


class Call(NamedTuple):
    """One call of a transform."""

    callee: int
    keywords: tuple[str, ...]
    """Of its last arguments."""
    inputs: tuple[int, ...]
    """For each argument, the number of the earlier result that it is; or −1, −2... for a value
    that the dataset's own code has made."""


@dataclass(frozen=True)
class ViewBranches:
    """A transform that makes several views of one image."""

    shared: Chain
    views: Sequence[Chain]

    def __call__(self, image: Any) -> list[Any]:
        image = run_chain(self.shared, image)
        return [run_chain(chain, image) for chain in self.views]


@dataclass(frozen=True)
class PerValueTransform:
    """A transform of several values with a chain for each, as for a pair of images."""

    chains: Sequence[Chain]

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        return tuple(map(run_chain, self.chains, values))


@dataclass(frozen=True)
class WithArguments:
    """Calls a transform with the arguments that one value holds."""

    transform: Callable[..., Any]
    keywords: tuple[str, ...]

    def __call__(self, arguments: Sequence[Any]) -> Any:
        count = len(arguments) - len(self.keywords)
        named = dict(zip(self.keywords, arguments[count:], strict=True))
        return self.transform(*arguments[:count], **named)


def chains_of(calls: Sequence[Call], outputs: Sequence[int]) -> list[list[int]]:
    """For each output of calls with one argument: its input's number, then its calls."""
    chains = [[output] for output in outputs]
    for chain in chains:
        while chain[0] >= 0:
            (source,) = calls[chain[0]].inputs
            chain.insert(0, source)
    return chains


def joined_transform(callees: Sequence[Any], calls: Sequence[Call], outputs: Sequence[int]) -> Any:
    """One transform that gives these results of the calls. Raises `ValueError` if none can."""

    def steps(numbers: Sequence[int]) -> list[Any]:
        return [
            Keyworded(step, call.keywords) if call.keywords else step
            for call in map(calls.__getitem__, numbers)
            for step in flatten_transforms(callees[call.callee])
        ]

    chains = chains_of(calls, outputs)
    alike = itertools.takewhile(lambda step: len(set(step)) == 1, zip(*chains, strict=False))
    shared = [step[0] for step in alike]
    own = [chain[len(shared) :] for chain in chains]
    made = [number for numbers in (shared, *own) for number in numbers]
    inputs = [number for number in made if number < 0]
    if sorted(made) != [*range(-len(inputs), len(calls))]:
        raise ValueError("a result is lost, or only some of the views share it")
    if len(chains) == 1:
        return steps(shared[1:])
    if shared:
        return ViewBranches(steps(shared[1:]), list(map(steps, own)))
    if inputs != sorted(inputs, reverse=True):
        raise ValueError("its results are in another order than its inputs")
    return PerValueTransform([steps(chain[1:]) for chain in own])
