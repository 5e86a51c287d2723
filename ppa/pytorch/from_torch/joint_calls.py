"""The callables that stages run on an image and its target together.

Stores' fingerprints hold their names and their fields' names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppa.pytorch.from_torch.adapters import Restoring, channels_last, unchanged
from ppa.pytorch.from_torch.difference import comparable_type
from ppa.pytorch.from_torch.stages import pixel_mode
from ppa.pytorch.from_torch.targets import TargetRules, refuse_unusual

JointStep = Callable[[Any, Any], tuple[Any, Any]]
"""Takes an image and its target, and gives both."""


@dataclass(frozen=True)
class OriginalTransform:
    """Runs one of a library's transforms as it is."""

    rules: TargetRules
    transform: Any
    restores: type | None
    """The class that it takes the image in, if that comes as ppa's ops give it."""

    def __call__(self, image: Any, target: Any) -> tuple[Any, Any]:
        if self.restores:
            image = Restoring(unchanged, self.restores)(image)
        return self.rules.call(self.transform, image, target)


@dataclass(frozen=True)
class ToPixels:
    """Converts an image for ppa's ops. It refuses an item that they were not chosen for."""

    rules: TargetRules
    kind: type
    mode: str | None
    contents: frozenset[str]

    def __call__(self, image: Any, target: Any) -> tuple[Any, Any]:
        if (comparable_type(image), pixel_mode(image)) != (self.kind, self.mode):
            refuse_unusual(f"an image that is not {self.mode}, or of another class")
        if (found := self.rules.contents(target)) is None or found - self.contents:
            refuse_unusual("another kind of value beside its image")
        return channels_last(image) if torch.is_tensor(image) else np.asarray(image), target


@dataclass(frozen=True)
class JointCall:
    """A stage's function, which takes an image and its target through some steps."""

    fields: tuple[str, str]
    packs_by: TargetRules | None
    """For a first stage, whose target comes as the dataset's several values."""
    steps: tuple[JointStep, ...]

    def __call__(self, image: Any, *values: Any) -> dict[str, Any]:
        target = self.packs_by.pack(image, *values) if self.packs_by else values[0]
        for step in self.steps:
            image, target = step(image, target)
        return dict(zip(self.fields, (image, target), strict=True))
