"""Reads a few items of a dataset, and finds whether its transform can be applied outside it."""

import contextlib
import copy
import functools
import operator
import signal
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ppa.engine.inspection import digest_samples
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.steps import owned_copy
from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.user_code import run_user_setup
from ppa.pytorch.batch_tensors import BatchTensors
from ppa.pytorch.from_torch.adapters import Nested, unchanged
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.held_callables import shallow_copy
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.libraries.torchvision import (
    has_images_without_objects,
    update_joint_transform,
)
from ppa.pytorch.item_structure import ItemPath, argument_template, common_paths, value_at

R = TypeVar("R")

PROBED_ITEMS = 16
MAX_CALLS = 100
"""A stand-in that is called more often runs the real transform, or a retry might never end."""
_ATTRIBUTES = ("transform", "transforms", "augment", "augmentation", "augmentations", "tfms")


@dataclass(frozen=True)
class TransformSite:
    """Where a dataset keeps its transform, how it calls it, and where in an item the results go."""

    attribute: str
    result_paths: tuple[ItemPath, ...]
    field_paths: tuple[ItemPath, ...]
    """As `result_paths`, but for a result that is a container, the paths to the values in it."""
    splits_compose: bool
    keywords: tuple[str, ...]
    nested: tuple[Any, tuple[ItemPath, ...]] | None
    """If it is called with containers: those, and the paths to the values in them."""

    def transforms(self, dataset: Any) -> list[Callable[..., Any]]:
        """The dataset's single transforms, each wrapped to take the values at `field_paths`."""
        transform = getattr(dataset, self.attribute)
        steps = flatten_transforms(transform) if self.splits_compose else [transform]
        steps = [Keyworded(step, self.keywords) if self.keywords else step for step in steps]
        return [Nested(step, *self.nested) if self.nested else step for step in steps]


def with_transform(dataset: Any, attribute: str, function: Callable[..., Any]) -> Any:
    """A shallow copy of the dataset, with `function` as its transform."""
    other, was = shallow_copy(dataset), getattr(dataset, attribute)
    if isinstance(was, list | tuple):
        setattr(other, attribute, [function])
    else:
        vars(other)[attribute] = function
    if attribute == "transform":
        update_joint_transform(other, function)
    return other


@contextlib.contextmanager
def temporary_seed(generators: RandomGenerators, seed: int = 0) -> Iterator[None]:
    """Seeds the generators for the length of a block, in which warnings are silenced."""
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


def copy_item(item: Any) -> Any:
    """A copy of an item, since a dataset may write each one into the same memory."""
    # Tensors are cloned first: `deepcopy` would copy all the storage that a view is part of.
    with contextlib.suppress(Exception):  # what can't be copied is compared as it is
        return copy.deepcopy(item, {id(it): owned_copy(it) for _, it in BatchTensors(item).found})
    return item


class DatasetProbe:
    """Reads a few items of a torch dataset under fixed seeds, to test how it behaves."""

    def __init__(
        self, dataset: Any, indices: np.ndarray, count: int = PROBED_ITEMS, timeout_s: int = 0
    ) -> None:
        """With `timeout_s`, an item that takes longer kills the process: it may be deadlocked."""
        self.dataset, self.generators = dataset, RandomGenerators(dataset)
        self.targets_differ = has_images_without_objects(dataset, indices)
        """Whether its targets are known to differ in their keys, though no probed one may."""
        self.tries: list[tuple[int, int]] = []
        """Each item's seed and index. A bad item is left out, for the loader to report or skip."""
        self.items: list[Any] = []
        self.slowest_s, failures = 0.0, []
        spread = indices[np.linspace(0, len(indices) - 1, count).astype(int)]
        for seed, index in enumerate(spread.tolist()):
            started, take = time.monotonic(), functools.partial(operator.getitem, dataset, index)
            try:
                with _killed_after(timeout_s), temporary_seed(self.generators, seed):
                    item = run_user_setup("taking an item from the dataset", take)
                    self.items.append(copy_item(item))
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

    def of_stand_in(self, dataset: Any, has_own_items: bool) -> "DatasetProbe":
        """The probe of a dataset that is made from this one, with the same seeds and indices."""
        other = copy.copy(self)
        other.dataset = dataset
        if has_own_items:
            other.items = self._take(dataset, copy_item)
        return other

    @property
    def draws(self) -> bool:
        """Whether reading an item draws from a generator."""
        return self.draws_in(self.dataset)

    def draws_in(self, dataset: Any) -> bool:
        with temporary_seed(self.generators):
            before = self.generators.snapshot()
            dataset[self.tries[0][1]]
            return self.generators.drawn_from(before) is not None

    @property
    def has_state(self) -> bool:
        """Whether its items depend on those read before, as by a counter or an iterator."""
        if not self.varies:
            return False
        before = DependencyScan(self.dataset).digests
        self._take(self.dataset)
        return DependencyScan(self.dataset).digests != before

    def _take(self, dataset: Any, then: Callable[[Any], R] = unchanged) -> list[R]:
        items = []
        for seed, index in self.tries:
            with temporary_seed(self.generators, seed):
                items.append(then(dataset[index]))
        return items

    def untransformed(self, attribute: str, then: Callable[[Any], Any] = unchanged) -> list[Any]:
        """The same items without the transform that is in `attribute`, each passed to `then`."""
        return self.items_with(attribute, unchanged, then)

    def items_with(self, attribute: str, transform: Any, then: Callable[[Any], R]) -> list[R]:
        """The same items with another transform in `attribute`, each passed to `then`."""
        return self._take(with_transform(self.dataset, attribute, transform), then)

    def _trace_results(self, attribute: str) -> tuple[tuple[ItemPath, ...], tuple[str, ...]]:
        """Where the transform's results go in an item, and the keywords that it is called with.

        Bare objects stand in for the results, so a dataset that does more to them fails here.
        """
        calls = list[tuple[list[object], tuple[str, ...]]]()

        def mark(*values: Any, **named: Any) -> Any:
            if len(calls) > MAX_CALLS:
                return getattr(self.dataset, attribute)(*values, **named)
            marks = [object() for _ in (*values, *named)]
            calls.append((marks, tuple(named)))
            return dict(zip(named, marks, strict=True)) if named else unchanged(*marks)

        def locate(item: Any) -> tuple[tuple[ItemPath, ...], tuple[str, ...]]:
            (marks, keywords), paths = calls.pop(), common_paths([item])
            found = [[path for path in paths if value_at(item, path) is each] for each in marks]
            return tuple(path for (path,) in found), keywords

        (agreed,) = set(self.items_with(attribute, mark, locate))
        return agreed

    def _gives_same_items(self, site: TransformSite) -> bool:
        """Whether applying the transforms outside the dataset gives the dataset's own items."""

        def digest(item: Any, transforms: Iterable[Callable[..., Any]]) -> str:
            paths = site.field_paths
            values = [value_at(item, path) for path in paths]
            for transform in transforms:
                values = [transform(*values)] if len(values) == 1 else transform(*values)
            rest = (p for p in common_paths([item]) if all(p[: len(it)] != it for it in paths))
            pairs = [*((it, value_at(item, it)) for it in rest), *zip(paths, values, strict=True)]
            return digest_samples([{str(path): value for path, value in pairs}])

        outside = functools.partial(digest, transforms=site.transforms(self.dataset))
        expected = [digest(item, ()) for item in self.items]
        return self.untransformed(site.attribute, outside) == expected

    def _possible_sites(self, attribute: str, flattens: bool) -> Iterator[TransformSite]:
        results, keywords = self._trace_results(attribute)
        items = self.untransformed(attribute)
        arguments = [tuple(value_at(item, path) for path in results) for item in items]
        inner = common_paths(arguments) if flattens else [(n,) for n in range(len(results))]
        fields = tuple((*results[path[0]], *path[1:]) for path in inner)
        nested = None if fields == results else (argument_template(arguments[0], inner), (*inner,))
        for splits_compose in (True, False):
            yield TransformSite(attribute, results, fields, splits_compose, keywords, nested)

    def find_transform(self, flattens: bool = True) -> TransformSite | None:
        """The dataset's transform, if it has one that can be applied outside it.

        Without `flattens`, each of its arguments is one field, even if that is a container.
        """
        for attribute in (name for name in _ATTRIBUTES if getattr(self.dataset, name, None)):
            with contextlib.suppress(Exception):  # it then can't be applied outside
                sites = self._possible_sites(attribute, flattens and not self.targets_differ)
                return next(filter(self._gives_same_items, sites))
        return None
