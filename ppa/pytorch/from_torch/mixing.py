"""Finds a collate function that only batches its items and applies MixUp or CutMix."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ppa.engine.random_generators import RandomGenerators
from ppa.pipeline.definitions import Stage
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.held_callables import held_callables
from ppa.pytorch.from_torch.libraries import mixing_op
from ppa.pytorch.from_torch.probe import temporary_seed

_BATCHES_TRIED = 8


class BatchMixing(NamedTuple):
    """The batch stage that stands in for a collate function."""

    op: Stage
    name: str
    """Of the transform that it replaces."""
    container: type
    """What the function returns the images and labels in."""


def _result_and_draws(
    function: Callable[[Any], Any], items: list[Any], generators: RandomGenerators, seed: int
) -> tuple[Any, list[Any]]:
    with temporary_seed(generators, seed):
        return function(copy.deepcopy(items)), generators.states()


def _does_only_this(collate: Callable[[Any], Any], mixer: Any, items: list[Any]) -> type | None:
    """The type of its batches, if they are the mixer's own, and it draws no more than that does."""
    generators, batch = RandomGenerators(collate), None
    for seed in range(_BATCHES_TRIED):
        some = items[: len(items) if seed == 0 else 2]
        batch, draws = _result_and_draws(collate, some, generators, seed)
        expected = _result_and_draws(
            lambda it: list(mixer(*data.default_collate(it))), some, generators, seed
        )
        if type(batch) not in (list, tuple) or first_difference((list(batch), draws), expected):
            return None
    return type(batch)


def find_mixing(collate: Callable[[Any], Any], items: list[Any]) -> BatchMixing | None:
    """The stage for a collate function like `lambda items: mixup(*default_collate(items))`."""
    with contextlib.suppress(Exception):
        images, labels = data.default_collate(items := items[: len(items) // 2 * 2])
        if (
            images.dtype != torch.float32
            or images.ndim != 4
            or labels.dtype != torch.int64
            or labels.ndim != 1
        ):
            return None
        for mixer in held_callables(collate):
            if (op := mixing_op(mixer)) and (container := _does_only_this(collate, mixer, items)):
                return BatchMixing(op, type(mixer).__name__, container)
    return None
