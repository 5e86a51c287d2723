"""Turns a dataset's transforms into stages: ppa's ops where they match, else the originals."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

from ppa.engine.random_generators import RandomGenerators
from ppa.pipeline.definitions import Stage
from ppa.pipeline.python import Python
from ppa.pipeline.strategy import NONE, ORIGINAL, PACKED, SOURCE
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.from_torch.adapters import Nested, Restoring, unchanged
from ppa.pytorch.from_torch.difference import comparable_type
from ppa.pytorch.from_torch.libraries import torchvision
from ppa.pytorch.from_torch.libraries.albumentations import Keyworded
from ppa.pytorch.from_torch.probe import temporary_seed


def transform_name(transform: Any) -> str:
    while isinstance(transform, Keyworded | Nested):
        transform = transform.transform
    return callable_name(transform)


def _pixel_mode(value: Any) -> str | None:
    """A PIL image's mode, as a `python` stage's option `returns` spells it."""
    return {"RGB": "rgb", "L": "grey"}.get(value.mode) if isinstance(value, Image.Image) else None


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
        zeros = torch.zeros([1] * value.ndim, dtype=value.dtype, device="cpu")
        return zeros.as_subclass(type(value))
    return None


class StageListBuilder:
    """Collects the stages that a dataset's transforms become, and gives them unique names."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.swapped: list[str] = []
        self.swaps: list[tuple[Stage, int, int]] = []
        """Each op of ppa's, and the range of transforms that it stands for."""
        self.source_returns: str | None = None

    def add(self, stage: Stage) -> None:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stage.name).lower()
        taken = {NONE, PACKED, ORIGINAL, SOURCE, *(other.name for other in self.stages)}
        names = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
        unique = next(it for it in names if it not in taken)
        self.stages.append(stage.model_copy(update={"name": unique}))

    def add_originals(self, transforms: Sequence[Any], fields: Sequence[str]) -> None:
        given: dict[str, Any] = {"fields": fields} if len(fields) > 1 else {"field": fields[0]}
        for transform in transforms:
            self.add(Python(transform, name=transform_name(transform), **given))

    def add_swapping(self, transforms: Sequence[Any], values: Sequence[Any], decoded: bool) -> None:
        """Adds ppa's ops where they match the transforms, and the originals elsewhere.

        `values` are like `intermediate_values`. With `decoded`, ppa made every sample an RGB array.
        """
        is_array = has_one_mode = decoded
        at = 0
        while at < len(transforms):
            op, count = torchvision.swap_for(transforms[at:], values[at])
            if count and not is_array and (mode := _pixel_mode(values[at])):
                is_array = has_one_mode or _all_swap(transforms[at:], values[at:])
                if is_array:
                    self._declare_returns(mode)
            if count and is_array:
                self.swapped += map(transform_name, transforms[at : at + count])
                if op is not None:
                    self.add(op)
                    self.swaps.append((op, at, at + count))
            else:
                transform, count = transforms[at], 1
                call = Restoring(transform, comparable_type(values[at])) if is_array else transform
                self.add(Python(call, name=transform_name(transform)))
                is_array = False
                has_one_mode &= torchvision.has_fixed_output_mode(transform)
            at += count
        if is_array and not getattr(getattr(values[-1], "dtype", None), "is_floating_point", False):
            restore = Restoring(unchanged, comparable_type(values[-1]))
            self.add(Python(restore, name="original_type"))

    def _declare_returns(self, returns: str) -> None:
        if self.stages:
            self.stages[-1] = self.stages[-1].model_copy(update={"returns": returns})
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


def _all_swap(transforms: Sequence[Any], values: Sequence[Any]) -> bool:
    """Whether all swap and none evens out the images' modes, which must then be alike to batch."""
    at = 0
    while at < len(transforms):
        _, count = torchvision.swap_for(transforms[at:], values[at])
        if not count or torchvision.class_name(transforms[at]) == "Grayscale":
            return False
        at += count
    return True
