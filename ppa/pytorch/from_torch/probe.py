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

from ppa.engine.inspection import digest_samples
from ppa.engine.random_generators import RandomGenerators
from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.user_code import run_user_setup
from ppa.pytorch.batch_tensors import BatchTensors
from ppa.pytorch.from_torch.adapters import Keyworded, Nested, unchanged
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.item_structure import ItemPath, argument_template, common_paths, value_at

PROBED_ITEMS = 16
_ATTRIBUTES = ("transform", "transforms", "augment", "augmentation", "augmentations", "tfms")


@dataclass(frozen=True)
class TransformSite:
    """Where a dataset can be split from its transform.

    An item is the dataset's without the transform, with `steps` applied to the values at `paths`.
    """

    attribute: str
    places: tuple[ItemPath, ...]
    """Where each of the transform's results goes in an item."""
    paths: tuple[ItemPath, ...]
    """Those, or for a result that is a container, the values in it."""
    opened: bool
    """Whether each member of a `Compose` is a step."""
    names: tuple[str, ...]
    """The keywords that the transform is called with."""
    nested: tuple[Any, tuple[ItemPath, ...]] | None
    """If it is called with containers: those, and the paths to the values in them."""

    def steps(self, dataset: Any) -> list[Callable[..., Any]]:
        transform = getattr(dataset, self.attribute)
        steps = flatten_transforms(transform) if self.opened else [transform]
        steps = [Keyworded(step, self.names) if self.names else step for step in steps]
        return [Nested(step, *self.nested) if self.nested else step for step in steps]


def flatten_transforms(transform: Any) -> list[Any]:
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
    return [step for member in members for step in flatten_transforms(member)]


def with_transform(dataset: Any, attribute: str, function: Callable[..., Any]) -> Any:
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
def temporary_seed(generators: RandomGenerators, seed: int = 0) -> Iterator[None]:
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


def copy_item(item: Any) -> Any:
    """A copy of an item, since a dataset may write each one into the same memory."""
    # Tensors are cloned first: `deepcopy` would copy all the storage that a view is part of.
    with contextlib.suppress(Exception):  # what can't be copied is compared as it is
        return copy.deepcopy(item, {id(it): _clone(it) for _, it in BatchTensors(item).found})
    return item


class DatasetProbe:
    """Some items of a dataset, each taken with a seed of its own."""

    def __init__(
        self, dataset: Any, indices: np.ndarray, count: int = PROBED_ITEMS, patience_s: int = 0
    ) -> None:
        """With `patience_s`, an item that takes longer kills the process: it may be deadlocked."""
        self.dataset, self.generators = dataset, RandomGenerators(dataset)
        self.tries: list[tuple[int, int]] = []
        """Each item's seed and index. A bad item is left out, for the loader to report or skip."""
        self.items: list[Any] = []
        self.slowest_s, failures = 0.0, []
        spread = indices[np.linspace(0, len(indices) - 1, count).astype(int)]
        for seed, index in enumerate(spread.tolist()):
            started, take = time.monotonic(), functools.partial(operator.getitem, dataset, index)
            try:
                with _killed_after(patience_s), temporary_seed(self.generators, seed):
                    self.items.append(
                        copy_item(run_user_setup("taking an item from the dataset", take))
                    )
                self.tries.append((seed, index))
            except InputError as error:
                failures.append(error)
            self.slowest_s = max(self.slowest_s, time.monotonic() - started)
        if 2 * len(failures) > count:
            raise failures[0]

    @functools.cached_property
    def varies(self) -> bool:
        """Whether the same seeds give other items: it has state, or a generator out of reach."""
        return first_difference(self._take(self.dataset, copy_item), self.items) is not None

    @property
    def has_state(self) -> bool:
        """Whether its items depend on those read before, as by a counter or an iterator."""
        if not self.varies:
            return False
        before = DependencyScan(self.dataset).digests
        self._take(self.dataset)
        return DependencyScan(self.dataset).digests != before

    def _take(self, dataset: Any, then: Callable[[Any], Any] = lambda item: item) -> list[Any]:
        items = []
        for seed, index in self.tries:
            with temporary_seed(self.generators, seed):
                items.append(then(dataset[index]))
        return items

    def bare(self, attribute: str, then: Callable[[Any], Any] = lambda item: item) -> list[Any]:
        return self._take(with_transform(self.dataset, attribute, unchanged), then)

    def _marked(self, attribute: str) -> tuple[tuple[ItemPath, ...], tuple[str, ...]]:
        """Where the transform's results go in an item, and the names that it is called with.

        They are bare objects, so a dataset that does anything more to them fails here.
        """
        calls = []

        def mark(*values: Any, **named: Any) -> Any:
            marks = [object() for _ in (*values, *named)]
            calls.append((marks, tuple(named)))
            return dict(zip(named, marks, strict=True)) if named else unchanged(*marks)

        def places(item: Any) -> tuple[tuple[ItemPath, ...], tuple[str, ...]]:
            (marks, names), paths = calls.pop(), common_paths([item])
            found = [[path for path in paths if value_at(item, path) is each] for each in marks]
            return tuple(path for (path,) in found), names

        ((paths, names),) = set(self._take(with_transform(self.dataset, attribute, mark), places))
        return paths, names

    def _same_outside(self, seam: TransformSite) -> bool:
        def finished(item: Any) -> str:
            values = [value_at(item, path) for path in seam.paths]
            for step in seam.steps(self.dataset):
                values = [step(*values)] if len(values) == 1 else step(*values)
            return _digest(item, dict(zip(seam.paths, values, strict=True)))

        expected = [
            _digest(it, {path: value_at(it, path) for path in seam.paths}) for it in self.items
        ]
        return self.bare(seam.attribute, finished) == expected

    def _seams(self, attribute: str) -> Iterator[TransformSite]:
        places, names = self._marked(attribute)
        arguments = [
            tuple(value_at(item, place) for place in places) for item in self.bare(attribute)
        ]
        inner = common_paths(arguments)
        paths = tuple((*places[path[0]], *path[1:]) for path in inner)
        nested = None if paths == places else (argument_template(arguments[0], inner), tuple(inner))
        for opened in (True, False):
            yield TransformSite(attribute, places, paths, opened, names, nested)

    def seam(self) -> TransformSite | None:
        for attribute in (name for name in _ATTRIBUTES if getattr(self.dataset, name, None)):
            with contextlib.suppress(Exception):  # whatever goes wrong, the dataset then runs whole
                if seam := next(filter(self._same_outside, self._seams(attribute)), None):
                    return seam
        return None


def _digest(item: Any, transformed: dict[ItemPath, Any]) -> str:
    """Of the item, with `transformed` in place of what it has at those paths."""
    paths = common_paths([item])
    rest = (p for p in paths if not any(p[: len(it)] == it for it in transformed))
    values = {path: value_at(item, path) for path in rest} | transformed
    return digest_samples([{str(path): value for path, value in values.items()}])
