"""Finds a collate function that only batches its items and applies MixUp or CutMix."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ppa.engine.random_generators import RandomGenerators
from ppa.pipeline.definitions import Stage
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.held_callables import held_callables
from ppa.pytorch.from_torch.libraries import mixing_op
from ppa.pytorch.from_torch.probe import temporary_seed

_SIZES_TRIED = 8


class CollateSwap(NamedTuple):
    """The batch stage that stands in for a collate function."""

    op: Stage
    name: str
    """Of the transform that it replaces."""
    container: type
    """What the function returns the images and labels in."""


def _outcome(
    function: Callable[[Any], Any], items: list[Any], generators: RandomGenerators, seed: int
) -> tuple[Any, list[Any]]:
    """Its result, or None if it raises, and the generators' states afterwards."""
    with temporary_seed(generators, seed):
        result = None
        with contextlib.suppress(Exception):  # timm refuses a batch of an odd size
            result = function(copy.deepcopy(items))
        return result, generators.states()


def _does_only_this(
    collate: Callable[[Any], Any], mixer: Any, batches: list[list[Any]]
) -> type | None:
    """The type of its batches, if they are the mixer's own and it neither draws more nor counts."""
    generators, state, kinds = RandomGenerators(collate), DependencyScan(collate).digests, set()
    for seed, items in enumerate(batches):
        batch, draws = _outcome(collate, items, generators, seed)
        expected = _outcome(
            lambda it: list(mixer(*data.default_collate(it))), items, generators, seed
        )
        if batch is not None:
            kinds.add(type(batch))
        if first_difference((batch and list(batch), draws), expected):
            return None
    is_plain = kinds in ({list}, {tuple}) and DependencyScan(collate).digests == state
    return kinds.pop() if is_plain else None


def find_mixing(
    collate: Callable[[Any], Any], items: list[Any], batch_size: int | None
) -> CollateSwap | None:
    """The stage for a collate function like `lambda items: mixup(*default_collate(items))`."""
    with contextlib.suppress(Exception):
        images, labels = data.default_collate(items)
        if (images.dtype, images.ndim, labels.dtype, labels.ndim) != (
            torch.float32,
            4,
            torch.int64,
            1,
        ):
            return None
        # Batches of other sizes, and of the real one, have small images so as to cost little.
        small = itertools.cycle([(image[:, :8, :8].clone(), label) for image, label in items])
        sizes = (*range(1, _SIZES_TRIED + 1), batch_size or 1)
        batches = [items, *(list(itertools.islice(small, size)) for size in sizes)]
        for mixer in held_callables(collate):
            if (op := mixing_op(mixer)) and (container := _does_only_this(collate, mixer, batches)):
                return CollateSwap(op, type(mixer).__name__, container)
    return None
