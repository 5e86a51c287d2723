"""What a training script puts around its transforms: several views, and mixed batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from epochs import Epochs
from torch.utils.data import default_collate
from torchvision.transforms import v2

from .definitions import CLASSES, Recipe, View

Transform = Callable[[Any], Any]


class MultiView:
    def __init__(self, transforms: list[Transform]) -> None:
        self.transforms = transforms

    def __call__(self, image: Any) -> list[Any]:
        return [transform(image) for transform in self.transforms]


def all_views(recipe: Recipe, transform_of: Callable[[View], Transform]) -> Transform:
    """A transform that gives the recipe's only view, or a list of its views."""
    transforms = {view: transform_of(view) for view in recipe.views}
    each = [transforms[view] for view in recipe.views]
    return MultiView(each) if len(each) > 1 else each[0]


def collate_function(recipe: Recipe) -> Callable[[list[Any]], Any]:
    if recipe.mix_alphas is None:
        return default_collate
    mixup = v2.MixUp(alpha=recipe.mix_alphas[0], num_classes=CLASSES)
    mix = v2.RandomChoice([mixup, v2.CutMix(alpha=recipe.mix_alphas[1], num_classes=CLASSES)])

    def collate(batch: list[Any]) -> Any:
        return mix(*default_collate(batch))

    return collate


def mixing(recipe: Recipe, epochs: Epochs) -> Epochs:
    """The same epochs, with their normalised batches mixed in this process if the recipe says."""
    if recipe.mix_alphas is None:
        return epochs
    from timm.data import Mixup  # which works in place, and so is faster than torchvision's

    torch.set_num_threads(1)  # more would only take the workers' cores
    mix = Mixup(*recipe.mix_alphas, label_smoothing=0, num_classes=CLASSES)

    def mixed(images: torch.Tensor) -> torch.Tensor:
        return mix(images, torch.zeros(len(images), dtype=torch.int64))[0]

    return replace(epochs, run=lambda: map(mixed, epochs.run()))
