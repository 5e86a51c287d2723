"""Turns a dataset's transforms into stages: ppa's ops where they match, else the originals."""

import copy
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from ppa.engine.random_generators import RandomGenerators
from ppa.ops.composite import Views
from ppa.pipeline.definitions import Stage
from ppa.pipeline.kinds import Composite
from ppa.pipeline.python import Python
from ppa.pipeline.strategy import NONE, ORIGINAL, PACKED, SOURCE
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.from_torch import libraries
from ppa.pytorch.from_torch.adapters import (
    Nested,
    OpsWithFallback,
    Restoring,
    channels_last,
    is_adapter,
    unchanged,
)
from ppa.pytorch.from_torch.basic_swaps import basic_swap_for
from ppa.pytorch.from_torch.calls.call_graph import WithArguments
from ppa.pytorch.from_torch.difference import comparable_type
from ppa.pytorch.from_torch.libraries import torchvision
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.libraries.swaps import TransformSwap, channel_count, holds_pixels
from ppa.pytorch.from_torch.probe import temporary_seed


def transform_name(transform: Any) -> str:
    while isinstance(transform, Keyworded | Nested | WithArguments):
        transform = transform.transform
    return callable_name(transform)


def pixel_mode(value: Any) -> str | None:
    """An 8-bit image's mode, as a `python` stage's option `returns` spells it."""
    if isinstance(value, np.ndarray):
        return "rgb" if value.dtype == np.uint8 and value.shape[2:] == (3,) else None
    if not holds_pixels(value):
        return None
    return "rgb" if channel_count(value) == 3 else "grey"


def intermediate_values(transforms: Sequence[Any], image: Any) -> list[Any]:
    """Runs the transforms on `image`. Returns each one's input, and then the last one's result."""
    values = [image]
    with temporary_seed(RandomGenerators(transforms)):
        for transform in transforms:
            values.append(transform(copy.deepcopy(values[-1])))
    return values


def tiny_example(value: Any) -> Any:
    """A one-pixel value of the same type, mode, dtype and axes, which are what decide a swap."""
    if isinstance(value, Image.Image):
        return Image.new(value.mode, (1, 1))
    if isinstance(value, torch.Tensor):
        shape = (min(len(value), 4), 1, 1) if value.ndim == 3 else (1,) * value.ndim
        return torch.zeros(shape, dtype=value.dtype, device="cpu").as_subclass(type(value))
    if type(value) is np.ndarray and value.ndim == 3:
        return np.zeros((1, 1, min(value.shape[2], 4)), value.dtype)
    return None


class TransformChain(NamedTuple):
    """Transforms that run in turn, with a `tiny_example` of each one's input and of the result."""

    transforms: Sequence[Any]
    examples: Sequence[Any]

    def after(self, count: int) -> "TransformChain":
        return TransformChain(self.transforms[count:], self.examples[count:])


class SwapRecord(NamedTuple):
    """An op of ppa's, with the transforms that it stands for and all that run before them."""

    op: Stage
    before: tuple[Any, ...]
    replaced: tuple[Any, ...]


def unique_name(name: str, stages: Sequence[Stage]) -> str:
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    taken = {NONE, PACKED, ORIGINAL, SOURCE, *(other.name for other in stages)}
    names = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
    return next(it for it in names if it not in taken)


def _drawing_apart(stage: Stage) -> Stage:
    """The stage, marked as meant to draw apart from those of other views."""
    if isinstance(stage, Composite):
        return stage.model_copy(update={"stages": tuple(map(_drawing_apart, stage.stages))})
    return stage if isinstance(stage, Python) else stage.model_copy(update={"independent": True})


class StageListBuilder:
    """Collects the stages that a dataset's transforms become, and gives them unique names."""

    def __init__(self, decoded: bool = False, basic: bool = False) -> None:
        """With `decoded`, ppa makes every sample an RGB array. `basic` is for `basic_swaps.py`."""
        self.stages: list[Stage] = []
        self.swapped: list[str] = []
        self.swaps: list[SwapRecord] = []
        self.source_returns: str | None = None
        self._basic, self._swap_for = basic, basic_swap_for if basic else libraries.swap_for
        self._is_array = decoded
        """Whether the image is in the form that ppa's ops take, and not the dataset's own."""
        self._has_one_mode = decoded
        self._done: list[Any] = []
        self._is_view = False

    @property
    def kept(self) -> list[str]:
        """The stages whose transforms run as they are."""
        return [it.name for it in self.stages if isinstance(it, Python) and not is_adapter(it.call)]

    def add(self, stage: Stage) -> None:
        self.stages.append(stage.model_copy(update={"name": unique_name(stage.name, self.stages)}))

    def add_originals(self, transforms: Sequence[Any], fields: Sequence[str]) -> None:
        given: dict[str, Any] = {"fields": fields} if len(fields) > 1 else {"field": fields[0]}
        for transform in transforms:
            self.add(Python(transform, name=transform_name(transform), **given))

    def add_swapping(self, chain: TransformChain) -> None:
        """Adds ppa's ops where they match the transforms, and the originals elsewhere."""
        while chain.transforms:
            swap, given = self._swap_for(chain.transforms, chain.examples[0]), chain.examples[0]
            if swap and not self._is_array and self._stays_in_one_mode([chain]):
                self._convert_to_array(given)
            if swap and self._is_array:
                self._record(swap, chain)
                count = swap.length
                if swap.op:
                    self.add(swap.op)
            else:
                count = self._add_swapped_if_pixels(chain) or self._add_original(chain)
            chain = chain.after(count)

    def restore_type(self, example: Any) -> None:
        """At the end, makes pixels what the dataset gives. Floats need no stage for that."""
        if self._is_array and not getattr(
            getattr(example, "dtype", None), "is_floating_point", False
        ):
            self.add(Python(Restoring(unchanged, comparable_type(example)), name="original_type"))

    def add_views(self, names: Sequence[str], chains: Sequence[TransformChain]) -> None:
        """Adds a copy of the image under each name, and its chain. Without examples, none swaps."""
        if (
            not self._is_array
            and all(it.examples for it in chains)
            and self._stays_in_one_mode(chains)
        ):
            self._convert_to_array(chains[0].examples[0])
        lists = [self._view_stages(chain) for chain in chains]
        # `views` can hold only ppa's ops. Views with equal lists of those share one such stage.
        groups = itertools.groupby(zip(names, lists, strict=True), key=lambda view: view[1])
        for stages, group in groups:
            own = tuple(name for name, _ in group)
            inside = not any(isinstance(stage, Python) for stage in stages)
            self.add(Views(names=own, stages=stages if inside else (), keep=own[-1] != names[-1]))
            for name, stage in itertools.product(() if inside else own, stages):
                self.add(_drawing_apart(stage).model_copy(update={"field": name}))

    def _view_stages(self, chain: TransformChain) -> list[Stage]:
        view = copy.copy(self)  # which adds to the same lists of swaps
        view.stages, view._done, view._is_view = [], list(self._done), True
        if not chain.examples:
            return [Python(it, name=transform_name(it)) for it in chain.transforms]
        view.add_swapping(chain)
        view.restore_type(chain.examples[-1])
        return view.stages

    def _record(self, swap: TransformSwap, chain: TransformChain) -> None:
        replaced = tuple(chain.transforms[: swap.length])
        self.swapped += map(transform_name, replaced)
        self.swaps += [SwapRecord(swap.op, tuple(self._done), replaced)] if swap.op else []
        self._done += replaced

    def _add_original(self, chain: TransformChain) -> int:
        transform, kind = chain.transforms[0], comparable_type(chain.examples[0])
        call = Restoring(transform, kind) if self._is_array else transform
        self.add(Python(call, name=transform_name(transform)))
        self._is_array = False
        self._has_one_mode &= libraries.has_fixed_output_mode(transform)
        self._done.append(transform)
        return 1

    def _add_swapped_if_pixels(self, chain: TransformChain) -> int:
        """Adds the first few ops as one stage that checks each image's mode. Returns how many."""
        ops, first = list[Stage](), chain
        while chain.transforms and not self._basic and pixel_mode(chain.examples[0]):
            swap = self._swap_for(chain.transforms, chain.examples[0])
            if not swap or not (swap.op or ops):
                break
            if swap.op and ops and swap.op.declared_random and not ops[0].declared_random:
                break  # so that the fixed ones can be stored
            self._record(swap, chain)
            if swap.op:
                ops.append(swap.op.model_copy(update={"name": unique_name(swap.op.name, ops)}))
            chain = chain.after(swap.length)
        originals = tuple(first.transforms[: len(first.transforms) - len(chain.transforms)])
        if ops:
            kinds = (comparable_type(it.examples[0]) for it in (first, chain))
            call = OpsWithFallback(tuple(op.to_spec() for op in ops), originals, *kinds)
            self.add(Python(call, name=ops[0].name, random=ops[0].declared_random))
        return len(originals)

    def _stays_in_one_mode(self, chains: Sequence[TransformChain]) -> bool:
        """Whether every image is sure to have the mode of the chains' example, if they batch."""
        given = chains[0].examples[0]
        if not pixel_mode(given) or (self._basic and not isinstance(given, Image.Image)):
            return False
        return self._has_one_mode or all(map(self._all_swap, chains))

    def _all_swap(self, chain: TransformChain) -> bool:
        """Whether all swap and none evens out the images' modes, which must then be alike."""
        while chain.transforms:
            swap = self._swap_for(chain.transforms, chain.examples[0])
            if not swap or torchvision.class_name(chain.transforms[0]) == "Grayscale":
                return False
            chain = chain.after(swap.length)
        return True

    def _convert_to_array(self, example: Any) -> None:
        returns, self._is_array = pixel_mode(example), True
        if isinstance(example, torch.Tensor):
            self.add(Python(channels_last, returns=returns))
        elif self.stages:
            self.stages[-1] = self.stages[-1].model_copy(update={"returns": returns})
        elif self._is_view:
            self.add(Python(unchanged, name="pixels", returns=returns))
        else:
            self.source_returns = returns


def reads_exif(transforms: Sequence[Any], example: Any) -> bool:
    """Whether the transforms use the EXIF orientation, which ppa's decoder would not pass on."""

    def outputs(orientation: int) -> list[bytes]:
        value, seen = example.copy(), list[bytes]()
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        value.info = {"exif": exif.tobytes()}
        with temporary_seed(RandomGenerators(transforms)):
            for transform in transforms:
                if not isinstance(value := transform(value), Image.Image):
                    return [*seen, np.asarray(value).tobytes()] if hasattr(value, "shape") else seen
                seen.append(value.tobytes())
        return seen

    return outputs(1) != outputs(6)
