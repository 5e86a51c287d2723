"""Finding where a dataset applies its transform, and whether that can be done outside it."""

import contextlib
import copy
import functools
import operator
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision.datasets.vision import StandardTransform

from ppa.engine.generators import Generators
from ppa.engine.inspection import digest
from ppa.errors import InputError
from ppa.loading.adopt.adapters import Keyworded, Nested, unchanged
from ppa.loading.adopt.difference import difference
from ppa.loading.structure import Path, at, common_paths, template
from ppa.loading.tensors import BatchTensors
from ppa.spec.imports import run_users
from ppa.spec.reach import Reach

ITEMS = 16
_ATTRIBUTES = ("transform", "transforms", "augment", "augmentation", "augmentations", "tfms")


@dataclass(frozen=True)
class Seam:
    """Where a dataset can be split from its transform.

    An item is the dataset's without the transform, with `steps` applied to the values at `paths`.
    """

    attribute: str
    places: tuple[Path, ...]
    """Where each of the transform's results goes in an item."""
    paths: tuple[Path, ...]
    """Those, or for a result that is a container, the values in it."""
    opened: bool
    """Whether each member of a `Compose` is a step."""
    names: tuple[str, ...]
    """The keywords that the transform is called with."""
    nested: tuple[Any, tuple[Path, ...]] | None
    """If it is called with containers: those, and the paths to the values in them."""

    def steps(self, dataset: Any) -> list[Callable[..., Any]]:
        transform = getattr(dataset, self.attribute)
        steps = flattened(transform) if self.opened else [transform]
        steps = [Keyworded(step, self.names) if self.names else step for step in steps]
        return [Nested(step, *self.nested) if self.nested else step for step in steps]


def flattened(transform: Any) -> list[Any]:
    """Containers that only call their members in turn are opened, and their subclasses are not."""
    kind = type(transform)
    library = kind.__module__.partition(".")[0]
    if isinstance(transform, list | tuple) or kind is torch.nn.Sequential:
        members = list(transform)
    elif kind.__name__ == "Compose" and library in ("torchvision", "albumentations"):
        if getattr(transform, "p", 1) < 1 or getattr(transform, "processors", None):
            return [transform]
        members = transform.transforms
    else:
        return [transform]
    return [step for member in members for step in flattened(member)]


def replaced(dataset: Any, attribute: str, function: Callable[..., Any]) -> Any:
    """A shallow copy, so that the user's own stays as it is."""
    other, was = copy.copy(dataset), getattr(dataset, attribute)
    if isinstance(was, list | tuple):
        setattr(other, attribute, [function])
    else:
        vars(other)[attribute] = function
    if attribute == "transform" and isinstance(
        getattr(other, "transforms", None), StandardTransform
    ):
        other.transforms = StandardTransform(function, other.transforms.target_transform)
    return other


@contextlib.contextmanager
def seeded(generators: Generators, seed: int = 0) -> Iterator[None]:
    with generators.borrowed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generators.seed(seed)
        yield


@contextlib.contextmanager
def _killed_after(seconds: int) -> Iterator[None]:
    if not seconds:
        yield
        return
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    clone = tensor.clone()
    vars(clone).update(vars(tensor) | vars(clone))
    return clone


def snapshot(item: Any) -> Any:
    """A copy of an item, since a dataset may write each one into the same memory."""
    # Tensors are cloned first: `deepcopy` would copy all the storage that a view is part of.
    with contextlib.suppress(Exception):  # what can't be copied is compared as it is
        return copy.deepcopy(item, {id(it): _clone(it) for _, it in BatchTensors(item).found})
    return item


class Probe:
    """Some items of a dataset, each taken with a seed of its own."""

    def __init__(
        self, dataset: Any, indices: np.ndarray, count: int = ITEMS, patience_s: int = 0
    ) -> None:
        """With `patience_s`, an item that takes longer kills the process: it may be deadlocked."""
        self.dataset, self.generators = dataset, Generators(dataset)
        self.tries: list[tuple[int, int]] = []
        """Each item's seed and index. A bad item is left out, for the loader to report or skip."""
        self.items: list[Any] = []
        self.slowest_s, failures = 0.0, []
        spread = indices[np.linspace(0, len(indices) - 1, count).astype(int)]
        for seed, index in enumerate(spread.tolist()):
            started, take = time.monotonic(), functools.partial(operator.getitem, dataset, index)
            try:
                with _killed_after(patience_s), seeded(self.generators, seed):
                    self.items.append(snapshot(run_users("taking an item from the dataset", take)))
                self.tries.append((seed, index))
            except InputError as error:
                failures.append(error)
            self.slowest_s = max(self.slowest_s, time.monotonic() - started)
        if 2 * len(failures) > count:
            raise failures[0]

    @functools.cached_property
    def varies(self) -> bool:
        """Whether the same seeds give other items: it has state, or a generator out of reach."""
        return difference(self._take(self.dataset, snapshot), self.items) is not None

    @property
    def has_state(self) -> bool:
        """Whether its items depend on those read before, as by a counter or an iterator."""
        if not self.varies:
            return False
        before = Reach(self.dataset).digests
        self._take(self.dataset)
        return Reach(self.dataset).digests != before

    def _take(self, dataset: Any, then: Callable[[Any], Any] = lambda item: item) -> list[Any]:
        items = []
        for seed, index in self.tries:
            with seeded(self.generators, seed):
                items.append(then(dataset[index]))
        return items

    def bare(self, attribute: str, then: Callable[[Any], Any] = lambda item: item) -> list[Any]:
        return self._take(replaced(self.dataset, attribute, unchanged), then)

    def _marked(self, attribute: str) -> tuple[tuple[Path, ...], tuple[str, ...]]:
        """Where the transform's results go in an item, and the names that it is called with.

        They are bare objects, so a dataset that does anything more to them fails here.
        """
        calls = []

        def mark(*values: Any, **named: Any) -> Any:
            marks = [object() for _ in (*values, *named)]
            calls.append((marks, tuple(named)))
            return dict(zip(named, marks, strict=True)) if named else unchanged(*marks)

        def places(item: Any) -> tuple[tuple[Path, ...], tuple[str, ...]]:
            (marks, names), paths = calls.pop(), common_paths([item])
            found = [[path for path in paths if at(item, path) is each] for each in marks]
            return tuple(path for (path,) in found), names

        ((paths, names),) = set(self._take(replaced(self.dataset, attribute, mark), places))
        return paths, names

    def _same_outside(self, seam: Seam) -> bool:
        def finished(item: Any) -> str:
            values = [at(item, path) for path in seam.paths]
            for step in seam.steps(self.dataset):
                values = [step(*values)] if len(values) == 1 else step(*values)
            return _digest(item, dict(zip(seam.paths, values, strict=True)))

        expected = [_digest(it, {path: at(it, path) for path in seam.paths}) for it in self.items]
        return self.bare(seam.attribute, finished) == expected

    def _seams(self, attribute: str) -> Iterator[Seam]:
        places, names = self._marked(attribute)
        arguments = [tuple(at(item, place) for place in places) for item in self.bare(attribute)]
        inner = common_paths(arguments)
        paths = tuple((*places[path[0]], *path[1:]) for path in inner)
        nested = None if paths == places else (template(arguments[0], inner), tuple(inner))
        for opened in (True, False):
            yield Seam(attribute, places, paths, opened, names, nested)

    def seam(self) -> Seam | None:
        for attribute in (name for name in _ATTRIBUTES if getattr(self.dataset, name, None)):
            with contextlib.suppress(Exception):  # whatever goes wrong, the dataset then runs whole
                if seam := next(filter(self._same_outside, self._seams(attribute)), None):
                    return seam
        return None


def _digest(item: Any, transformed: dict[Path, Any]) -> str:
    """Of the item, with `transformed` in place of what it has at those paths."""
    paths = common_paths([item])
    rest = (p for p in paths if not any(p[: len(it)] == it for it in transformed))
    values = {path: at(item, path) for path in rest} | transformed
    return digest([{str(path): value for path, value in values.items()}])
