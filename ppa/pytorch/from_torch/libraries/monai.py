"""MONAI: its `Compose`, datasets and loaders. Stores' fingerprints hold `ComposeSlice`'s fields."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ppa.engine.random_generators import RandomGenerators
from ppa.errors import InputError
from ppa.pipeline.dependency_scan import DERIVED
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.batch_tensors import BatchPath, BatchTensors
from ppa.pytorch.from_torch.libraries.swaps import class_name_in
from ppa.store.monai_values import portable_attributes

_COMPOSE_OPTIONS = ("map_items", "unpack_items", "lazy", "overrides", "log_stats")
_RUN_OTHER_CODE = ("Lambda", "RandLambda", "Compose", "OneOf", "SomeOf", "RandomOrder")


def class_name(value: Any) -> str:
    """The name of its class, if that is MONAI's own. Empty for others, and for subclasses."""
    return class_name_in("monai", value)


def is_compose(transform: Any) -> bool:
    return class_name(transform) == "Compose"


@dataclass(frozen=True)
class ComposeSlice:
    """Runs one transform of a `Compose` as that would, or several that resample together."""

    transforms: tuple[Any, ...]
    options: dict[str, Any]
    address: int = field(metadata=DERIVED)
    """The first transform's in the user's process, by which MONAI matches it when inverting."""

    @property
    def __name__(self) -> str:
        return callable_name(self.transforms[-1])

    @property
    def gives_own_values(self) -> bool:
        """Whether the engine can do without a copy of the result, since nothing else holds it."""
        names = map(class_name, self.transforms)
        return all(name and not name.startswith(_RUN_OTHER_CODE) for name in names)

    def __call__(self, data: Any) -> Any:
        from monai.transforms.compose import execute_compose

        # Random transforms keep their last draws, which would look like a change of the dataset.
        before = [(it, dict(vars(it))) for it in _random_transforms_in(self.transforms)]
        try:
            result = execute_compose(data, self.transforms, **self.options)
        finally:
            for transform, attributes in before:
                transform.__dict__ = attributes
        tensors = BatchTensors(result)
        if id(self.transforms[0]) != self.address:  # a copy, as in a spawned worker
            for _, tensor in tensors.found:
                vars(tensor).update(portable_attributes(tensor))
        patches = [tensor for _, tensor in tensors.found if _is_small_view(tensor)]
        return tensors.replaced(patches, _compact)


def _is_small_view(tensor: torch.Tensor) -> bool:
    """Whether it is a part of a volume, all of which would be copied and sent with it."""
    plain = tensor.as_subclass(torch.Tensor)
    return plain.layout == torch.strided and plain.untyped_storage().nbytes() > 2 * plain.nbytes


def _compact(_: BatchPath, patch: torch.Tensor) -> torch.Tensor:
    return patch.as_subclass(torch.Tensor).clone().as_subclass(type(patch))


def _random_transforms_in(values: Iterable[Any], are_parts: bool = False) -> Iterator[Any]:
    """MONAI's own random transforms among the values, and the transforms that are their parts."""
    for value in values:
        if type(value) in (list, tuple) and value and callable(value[0]):
            yield from _random_transforms_in(value)
        elif class_name(value) and hasattr(value, "__call__" if are_parts else "set_random_state"):
            yield value
            yield from _random_transforms_in(vars(value).values(), are_parts=True)


def _options(compose: Any) -> dict[str, Any]:
    return {name: getattr(compose, name) for name in _COMPOSE_OPTIONS}


def _single_transforms(compose: Any) -> list[Any]:
    """Its transforms, with those of any inner `Compose` that treats them just as it does."""
    found = []
    for it in compose.transforms:
        is_alike = is_compose(it) and compose.lazy is False and _options(it) == _options(compose)
        found += _single_transforms(it) if is_alike else [it]
    return found


def _is_lazy(transform: Any, lazy: bool | None) -> bool:
    """Whether it may leave its resampling, or that of earlier transforms, to a later one."""
    from monai.transforms.traits import LazyTrait

    if lazy is not False and class_name(transform) == "ApplyPendingd":  # of some keys only
        return True
    return isinstance(transform, LazyTrait) and bool(transform.lazy if lazy is None else lazy)


def sequence_members(transform: Any) -> list[ComposeSlice] | None:
    """A `Compose` cut wherever no resampling is pending. None for anything else."""
    if not is_compose(transform):
        return None
    runs, is_pending = list[list[Any]](), False
    for it in _single_transforms(transform):
        is_lazy = _is_lazy(it, transform.lazy)
        resamples_first = class_name(it) != "ApplyPendingd" and (
            not is_lazy or it.requires_current_data
        )
        if resamples_first or not is_pending:
            runs.append([])
        runs[-1].append(it)
        is_pending = is_lazy
    return [ComposeSlice(tuple(run), _options(transform), id(run[0])) for run in runs]


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """A block in which `if transform:` leaves a `Compose`'s generators alone.

    Its truth is its length, and taking that gives all its transforms new, unseeded ones. No two
    readings of an item could then be compared.
    """
    module = sys.modules.get("monai.transforms.compose")
    if module is None or hasattr(module.Compose, "__bool__"):
        yield
        return
    module.Compose.__bool__ = lambda compose: bool(compose.transforms)
    try:
        yield
    finally:
        del module.Compose.__bool__


def plain_dataset(dataset: Any) -> Any:
    """A `Dataset` with the items of one that caches its fixed transforms. None for any other."""
    if (name := class_name(dataset)) not in ("CacheDataset", "PersistentDataset"):
        return None
    from monai import data, transforms

    compose = dataset.transform
    if not is_compose(compose):
        return None
    first_random = compose.get_index_of_first(
        lambda it: (
            isinstance(it, transforms.RandomizableTrait) or not isinstance(it, transforms.Transform)
        )
    )
    if first_random and compose.lazy is not False:  # what is cached has been resampled
        if name == "CacheDataset" and dataset.cache_num < len(dataset):
            return None
        compose, listed = copy.copy(compose), list(compose.transforms)
        listed.insert(first_random, transforms.ApplyPending())
        compose.transforms = tuple(listed)
    return data.Dataset(dataset.data, compose)


def without_disk_cache(dataset: Any) -> Any:
    """A `PersistentDataset` as at its first reading: its files drop the affines, by default."""
    if class_name(dataset) == "PersistentDataset":
        dataset = copy.copy(dataset)
        dataset.cache_dir = None
    return dataset


def note_on_caches(replaced: Iterable[Any]) -> str:
    """What to tell the user, if any of these datasets that have a stand-in is MONAI's."""
    name = next(filter(None, map(class_name, replaced)), None)
    return f" The {name}'s cache is not used: a store takes its place." if name else ""


def usual_collate(dataset: Any) -> Any:
    """What MONAI's DataLoader batches one of its datasets with. None for any other dataset."""
    if not any(it.__module__.startswith("monai.") for it in type(dataset).__mro__):
        return None
    return sys.modules["monai.data"].list_data_collate


def only_seeds(worker_init: Any) -> bool:
    """Whether it is the `worker_init_fn` of MONAI's DataLoader."""
    return worker_init is getattr(sys.modules.get("monai.data"), "worker_init_fn", False)


def only_buffers(loader: Any) -> bool:
    """Whether it is a `ThreadDataLoader` that gives each batch once."""
    return class_name(loader) == "ThreadDataLoader" and loader.repeats == 1


def refuse_draws_in_step(dataset: Any, is_seeded_by_monai: bool) -> None:
    """Raises for a `ZipDataset` whose members stay aligned only by having equal seeds."""
    if class_name(dataset) != "ZipDataset":
        return
    # A `Compose` has a generator, though all its transforms may be fixed.
    lists = (getattr(getattr(it, "transform", None), "transforms", ()) for it in dataset.data)
    common = set(RandomGenerators(None).snapshot())
    states = [own for it in lists if (own := set(RandomGenerators(it).snapshot()) - common)]
    if len(states) > 1 and (is_seeded_by_monai or any(states[0] & it for it in states[1:])):
        raise InputError(
            "the random transforms in this ZipDataset's members draw alike only because they have "
            "equal seeds, and ppa seeds each apart. Use one Dataset with dictionary transforms, or "
            "an ArrayDataset."
        )
