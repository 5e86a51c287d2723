"""A chain of transforms as stages: ops of ours where they match, and the originals elsewhere."""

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
from ppa.pytorch.from_torch.adapters import Keyworded, Nested, Restoring, unchanged
from ppa.pytorch.from_torch.probe import temporary_seed
from ppa.pytorch.from_torch.swaps import swap_for, torchvision_name

_RUNS_OTHERS = ("Lambda", "RandomApply", "RandomChoice", "RandomOrder")


def transform_name(transform: Any) -> str:
    while isinstance(transform, Keyworded | Nested):
        transform = transform.transform
    return callable_name(transform)


def _promise(value: Any) -> str | None:
    return {"RGB": "rgb", "L": "grey"}.get(value.mode) if isinstance(value, Image.Image) else None


def intermediate_values(transforms: Sequence[Any], image: Any) -> list[Any]:
    """What each transform gets, and what the last returns."""
    values = [image]
    with temporary_seed(RandomGenerators(transforms)):
        for transform in transforms:
            values.append(transform(copy.deepcopy(values[-1])))
    return values


def tiny_example(value: Any) -> Any:
    """A tiny value that has all by which swaps are chosen: the type, mode, dtype and axes."""
    if isinstance(value, Image.Image):
        return Image.new(value.mode, (1, 1))
    if isinstance(value, torch.Tensor):
        return torch.zeros([1] * value.ndim, dtype=value.dtype, device="cpu").as_subclass(
            type(value)
        )
    return None


class StageListBuilder:
    """The stages that a dataset's transforms become."""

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
        self.stages.append(
            stage.model_copy(update={"name": next(n for n in names if n not in taken)})
        )

    def add_as_they_are(self, transforms: Sequence[Any], fields: Sequence[str]) -> None:
        given: dict[str, Any] = {"fields": fields} if len(fields) > 1 else {"field": fields[0]}
        for transform in transforms:
            self.add(Python(transform, name=transform_name(transform), **given))

    def add_swapping(self, transforms: Sequence[Any], values: Sequence[Any], decoded: bool) -> None:
        """`values` are like `results_of`. `decoded` says that our decoder made every sample RGB."""
        ours = sure_of_mode = decoded
        place = 0
        while place < len(transforms):
            op, count = swap_for(transforms[place:], values[place])
            if count and not ours and _promise(values[place]):
                ours = sure_of_mode or _all_swap(transforms[place:], values[place:])
                if ours:
                    self._promise(_promise(values[place]))
            if count and ours:
                self.swapped += map(transform_name, transforms[place : place + count])
                for stage in filter(None, [op]):
                    self.add(stage)
                    self.swaps.append((stage, place, place + count))
            else:
                transform, count = transforms[place], 1
                call = Restoring(transform, _kind(values[place])) if ours else transform
                self.add(Python(call, name=transform_name(transform)))
                ours, sure_of_mode = (
                    False,
                    sure_of_mode and torchvision_name(transform) not in ("", *_RUNS_OTHERS),
                )
            place += count
        if ours and not getattr(getattr(values[-1], "dtype", None), "is_floating_point", False):
            self.add(Python(Restoring(unchanged, _kind(values[-1])), name="original_type"))

    def _promise(self, returns: str | None) -> None:
        if self.stages:
            self.stages[-1] = self.stages[-1].model_copy(update={"returns": returns})
        else:
            self.source_returns = returns


def reads_exif(transforms: Sequence[Any], example: Any) -> bool:
    """As `ImageOps.exif_transpose` does. Our decoder's pixels would reach it without their tags."""

    def pictures(orientation: int) -> list[bytes]:
        value, seen = example.copy(), list[bytes]()
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        value.info = {"exif": exif.tobytes()}
        with temporary_seed(RandomGenerators(transforms)):
            for transform in transforms:
                if not isinstance(value := transform(value), Image.Image):
                    return [*seen, np.asarray(value).tobytes()] if hasattr(value, "shape") else seen
                seen.append(value.tobytes())
        return seen

    return pictures(1) != pictures(6)


def _kind(value: Any) -> type:
    return Image.Image if isinstance(value, Image.Image) else type(value)


def _all_swap(transforms: Sequence[Any], values: Sequence[Any]) -> bool:
    """Then nothing evens out the images' modes, so they must be alike to make a batch."""
    place = 0
    while place < len(transforms):
        _, count = swap_for(transforms[place:], values[place])
        if not count or torchvision_name(transforms[place]) == "Grayscale":
            return False
        place += count
    return True
