"""Compares swapped transforms with the originals, on a few images with their masks and boxes."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.errors import UnsplittableItemError
from ppa.pipeline.fields import coerce, image_size
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.from_torch.comparison import DatasetMismatchError, as_ops_array, op_matches
from ppa.pytorch.from_torch.difference import comparable_type, first_difference
from ppa.pytorch.from_torch.probe import DatasetProbe, TransformSite, temporary_seed
from ppa.pytorch.from_torch.stages import pixel_mode, reads_exif, tiny_example, transform_name
from ppa.pytorch.from_torch.target_stages import (
    TargetExample,
    TargetLayout,
    TargetSwap,
    rules_and_transforms,
)
from ppa.pytorch.from_torch.targets import TargetRules
from ppa.pytorch.item_structure import value_at

Pair = tuple[Any, Any]
"""An image and its target."""
_ARRAY_DTYPES = ("bool", "uint8", "int16", "int32", "int64", "float32")


def _is_close(ours: Any, theirs: Any) -> bool:
    """Whether two targets are equal, with their classes and attributes, up to float rounding."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(theirs, Mapping):
        return list(ours) == list(theirs) and all(_is_close(ours[it], theirs[it]) for it in theirs)
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))
    if not isinstance(theirs, torch.Tensor | np.ndarray):
        return first_difference(ours, theirs) is None
    forms = [(it.dtype, it.shape, getattr(it, "__dict__", None)) for it in (ours, theirs)]
    if forms[0] != forms[1]:
        return False
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if theirs.dtype.kind == "f":
        return np.allclose(ours, theirs, rtol=1e-5, atol=1e-3, equal_nan=True)
    return np.array_equal(ours, theirs)


def _one_of(values: Sequence[Any]) -> Any:
    """The value that all have, or None if they differ."""
    return values[0] if all(it == values[0] for it in values) else None


@dataclass(frozen=True)
class TargetTraces:
    """The probed items' images and targets, before each original transform and after the last."""

    probe: DatasetProbe
    rules: TargetRules
    transforms: Sequence[Any]
    arguments: Sequence[Sequence[Any]]
    """What the dataset gives its transform, for each item."""
    originals: Sequence[Any]
    """What runs on those when nothing is swapped."""

    def _run(self, transforms: Sequence[Any], pair: Pair, seed: int = 0) -> list[Pair]:
        pairs = [pair]
        with temporary_seed(self.probe.generators, seed):
            for transform in transforms:
                pairs.append(self.rules.call(transform, *copy.deepcopy(pairs[-1])))
        return pairs

    def trace(self, number: int) -> list[Pair]:
        """Made anew each time, since large images are too much to keep for all items."""
        image, *values = copy.deepcopy(self.arguments[number])
        return self._run(self.transforms, (image, self.rules.pack(image, *values)), number)

    def _example(self, pair: Pair) -> TargetExample:
        dtype = str(pair[1].dtype).removeprefix("torch.") if torch.is_tensor(pair[1]) else None
        known = dtype if dtype in _ARRAY_DTYPES else None
        return TargetExample(tiny_example(pair[0]), self.rules.contents(pair[1]), known)

    def layout(self, stays_joined: bool) -> TargetLayout:
        traces = [list(map(self._example, self.trace(it))) for it in range(len(self.arguments))]
        examples = []
        for of_items in zip(*traces, strict=True):
            images, contents, dtypes = zip(*of_items, strict=True)
            forms = [(type(it), pixel_mode(it), getattr(it, "dtype", None)) for it in images]
            all_contents = None if None in contents else frozenset[str]().union(*contents)
            image = images[0] if _one_of(forms) else None
            examples.append(TargetExample(image, all_contents, _one_of(dtypes)))
        return TargetLayout(examples, stays_joined)

    def last_image(self, target: Any, image: Any) -> Any:
        return self._run(self.transforms, (image, target))[-1][0]

    def check(self, swaps: Sequence[TargetSwap]) -> None:
        """Raises unless the single transforms give what the whole does, and each swap its own."""
        for number, arguments in enumerate(self.arguments):
            pairs, theirs = self.trace(number), copy.deepcopy(arguments)
            with temporary_seed(self.probe.generators, number):
                for transform in self.originals:
                    theirs = transform(*theirs)
            ours = pairs[-1][0], self.rules.unpack(copy.deepcopy(pairs[-1][1]))
            whole = theirs[0], unchanged(*theirs[1:])
            if found := first_difference(ours, whole, not self.probe.varies, "the result"):
                raise DatasetMismatchError(found)
            for swap in swaps:
                self._check_swap(swap, pairs, number)

    def _check_swap(self, swap: TargetSwap, pairs: Sequence[Pair], seed: int) -> None:
        """One that stands for a sequence of transforms is checked in its parts."""
        given, made = pairs[swap.place], pairs[swap.place + len(swap.effects)]
        for transform, part in swap.members or [(self.transforms[swap.place], swap)]:
            made = self._run([transform], given, seed)[-1] if swap.members else made
            if what := self._difference(part, transform, given, made, np.random.default_rng(seed)):
                raise DatasetMismatchError(f"{transform_name(transform)} gave {what}")
            given = made

    def _difference(
        self, swap: TargetSwap, transform: Any, given: Pair, theirs: Pair, rng: np.random.Generator
    ) -> str | None:
        """A geometric op draws a window, and the original is made to take the same."""
        (image, target), first = copy.deepcopy(given), swap.effects[0]
        ours = (first.before or unchanged)(target)
        if op := swap.geometric:
            pixels, draws = coerce(as_ops_array(image), op.accepts), rng.random(op.draws)
            window: Any = op.window(image_size(pixels), draws)
            theirs = self._run([self.rules.with_window(transform, window)], given)[-1]
            made, wanted = op.apply(pixels, draws), as_ops_array(theirs[0])
            if made.shape != wanted.shape or np.abs(made - wanted.astype(np.float32)).max() > 1:
                return "another image"
            with contextlib.suppress(UnsplittableItemError):  # which leaves it unmoved
                ours = self.rules.follow(ours, [window], first.fill or 0)
        elif swap.op and not op_matches(swap.op, image, theirs[0]):
            return "other values"
        for effects in swap.effects:
            ours = (effects.after or unchanged)(ours)
        return None if _is_close(ours, theirs[1]) else "other masks, boxes or labels"


def trace_targets(probe: DatasetProbe, site: TransformSite) -> TargetTraces | None:
    """The traces of a transform that takes an image and then other values. None for any other."""
    items = probe.untransformed(site.attribute)
    arguments = [[value_at(item, path) for path in site.field_paths] for item in items]
    image, *values = arguments[0]
    found = rules_and_transforms(probe.dataset, site)
    if not found or tiny_example(image) is None:
        return None
    traces = TargetTraces(probe, *found, arguments, site.transforms(probe.dataset))
    if comparable_type(image) is Image.Image:
        whole = functools.partial(traces.last_image, traces.rules.pack(image, *values))
        return None if reads_exif([whole], image) else traces
    return traces
