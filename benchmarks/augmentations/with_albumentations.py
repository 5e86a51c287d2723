"""The recipes in albumentations, from uint8 arrays to uint8 tensors.

Its resized crops are not antialiased, which is less work than the original's.
"""

import albumentations as A
import cv2

from .composition import Transform, all_views
from .definitions import BLUR_SIGMA, Recipe, View


def _policy_ops(
    shear: float, shift: int, angle: float, strength: float, interpolation: int
) -> list[A.BasicTransform]:
    """The ops that both policies draw from. The library has neither policy itself."""
    warp = {"interpolation": interpolation, "p": 1}
    factor, unchanged = (1 - strength, 1 + strength), (1, 1)
    return [
        *(A.Affine(shear={a: (-shear, shear), b: (0, 0)}, **warp) for a, b in ("xy", "yx")),
        *(A.Affine(translate_px={a: (-shift, shift), b: (0, 0)}, **warp) for a, b in ("xy", "yx")),
        A.Rotate((-angle, angle), **warp),
        A.ColorJitter(factor, unchanged, unchanged, (0, 0), p=1),
        A.ColorJitter(unchanged, factor, unchanged, (0, 0), p=1),
        A.ColorJitter(unchanged, unchanged, factor, (0, 0), p=1),
        A.Sharpen(p=1),
        A.Posterize((2, 7), p=1),
        A.Solarize((0, 1), p=1),
        A.AutoContrast(p=1),
        A.Equalize(p=1),
    ]


def _policy(view: View) -> A.OneOf:
    if view.policy == "trivial_augment":
        return A.OneOf([A.NoOp(p=1), *_policy_ops(45, 32, 135, 0.99, cv2.INTER_LINEAR)], p=1)
    # Solarising stands in for timm's SolarizeAdd, which is a look-up table too.
    ops = [*_policy_ops(15, 90, 27, 0.81, cv2.INTER_CUBIC), A.InvertImg(p=1), A.Solarize(p=1)]
    return A.OneOf(ops, p=0.5)


def _view(view: View) -> Transform:
    size = (view.size, view.size)
    if view.rotation:
        steps = [A.Rotate(view.rotation, p=1), A.CenterCrop(*size)]
    else:
        interpolation = cv2.INTER_CUBIC if view.bicubic else cv2.INTER_LINEAR
        crop = A.RandomResizedCrop(size, view.scale, interpolation=interpolation)
        steps = [crop, A.HorizontalFlip()]
    if view.policy:
        steps += [_policy(view) for _ in range(2 if view.policy == "rand_augment" else 1)]
    if view.jitter:
        steps.append(A.ColorJitter(*view.jitter, p=view.jitter_p))
    if view.gray_p:
        steps.append(A.ToGray(p=view.gray_p))
    if view.blur_p:  # with as many taps as each sigma needs, which is fewer on average
        steps.append(A.GaussianBlur(sigma_limit=BLUR_SIGMA, p=view.blur_p))
    if view.solarize_p:
        steps.append(A.Solarize(p=view.solarize_p))
    if view.erase_p:  # on bytes, which is cheaper than after normalising
        steps.append(A.Erasing(fill="random" if view.erase_with_noise else 0, p=view.erase_p))
    compose = A.Compose([*steps, A.ToTensorV2()])
    return lambda pixels: compose(image=pixels)["image"]


def on_pixels(recipe: Recipe) -> Transform:
    cv2.setNumThreads(0)  # as its manual advises for a DataLoader's workers
    return all_views(recipe, _view)
