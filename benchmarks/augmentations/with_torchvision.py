"""The recipes in torchvision: the originals on PIL images, and v2 on uint8 tensors."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from epochs import MEAN, STD
from PIL import Image
from stored_pixels import channels_first
from torchvision import transforms
from torchvision.transforms import InterpolationMode, v2

from .composition import Transform, all_views
from .definitions import BLUR_SIGMA, SOLARIZE_THRESHOLD, Recipe, View

BILINEAR, BICUBIC = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC


def _crop(library: ModuleType, view: View) -> list[Any]:
    if view.rotation:
        return [library.RandomRotation(view.rotation, BILINEAR), library.CenterCrop(view.size)]
    interpolation = BICUBIC if view.bicubic else BILINEAR
    return [library.RandomResizedCrop(view.size, view.scale, interpolation=interpolation)]


def _augment(library: ModuleType, view: View) -> list[Any]:
    def maybe(step: Any, p: float) -> Any:
        return step if p == 1 else library.RandomApply([step], p)

    steps = [] if view.rotation else [library.RandomHorizontalFlip()]
    if view.policy == "trivial_augment":
        steps.append(library.TrivialAugmentWide(interpolation=BILINEAR))
    if view.policy == "rand_augment":
        # timm's takes only PIL images. It applies each of two ops half of the time, so one on
        # average. This one's warps are bilinear, which is cheaper than timm's bicubic.
        steps.append(library.RandAugment(num_ops=1, magnitude=27, interpolation=BILINEAR))
    if view.jitter:
        steps.append(maybe(library.ColorJitter(*view.jitter), view.jitter_p))
    if view.gray_p:
        steps.append(library.RandomGrayscale(view.gray_p))
    if view.blur_p:
        steps.append(maybe(library.GaussianBlur(view.blur_taps, BLUR_SIGMA), view.blur_p))
    if view.solarize_p:
        steps.append(library.RandomSolarize(SOLARIZE_THRESHOLD, view.solarize_p))
    return steps


def _pil_view(view: View) -> transforms.Compose:
    if view.policy == "rand_augment":
        from timm.data import create_transform

        return create_transform(
            view.size,
            is_training=True,
            auto_augment="rand-m9-mstd0.5-inc1",
            interpolation="bicubic",
            re_prob=view.erase_p,
            re_mode="pixel",
        )
    steps = [*_crop(transforms, view), *_augment(transforms, view)]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    if view.erase_p:
        steps.append(transforms.RandomErasing(view.erase_p))
    return transforms.Compose(steps)


def _tensor_view(view: View) -> v2.Compose:
    """uint8 throughout. Resizing is fastest with channels last, and the rest with planes."""
    # Thirteen taps reach three of the largest sigma each way, and more would change little.
    view = replace(view, blur_taps=min(view.blur_taps, 13))
    steps = [*_crop(v2, view), torch.Tensor.contiguous, *_augment(v2, view)]
    if view.erase_p:  # on bytes, and never with noise, both of which are cheaper than the original
        steps.append(v2.RandomErasing(view.erase_p, inplace=True))
    return v2.Compose(steps)


def original(recipe: Recipe) -> Transform:
    """The recipe as people write it, for an `ImageFolder`."""
    views = all_views(recipe, _pil_view)
    if recipe.resizes:
        return transforms.Compose([transforms.Resize(256), *views.transforms])
    return views


def pil_on_pixels(recipe: Recipe) -> Transform:
    return transforms.Compose([Image.fromarray, all_views(recipe, _pil_view)])


def v2_on_pixels(recipe: Recipe) -> Transform:
    return transforms.Compose([channels_first, all_views(recipe, _tensor_view)])
