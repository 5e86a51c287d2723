"""What `from_torch` knows about other libraries' datasets and transforms."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ppa.errors import SpecError
from ppa.ops.color import Grayscale
from ppa.ops.image_kernel import PixelOp
from ppa.pipeline.definitions import Stage
from ppa.pipeline.kinds import Choice
from ppa.pytorch.from_torch.libraries import (
    albumentations,
    albumentations_transforms,
    monai,
    timm,
    torch,
    torchvision,
    torchvision_transforms,
)
from ppa.pytorch.from_torch.libraries.swaps import (
    NoMatchError,
    TransformSwap,
    channel_count,
    require,
)


def flatten_transforms(transform: Any) -> list[Any]:
    """The single transforms in lists and `Compose`s. A subclass may do more, so it stays whole."""
    if isinstance(transform, list | tuple):
        return [step for member in transform for step in flatten_transforms(member)]
    for library in (torch, torchvision, albumentations, monai):
        if (members := library.sequence_members(transform)) is not None:
            return flatten_transforms(members)
    return [transform]


def is_altered(transform: Any) -> bool:
    """Whether it has a hook, or a method or a table of its own in place of its class's."""
    if isinstance(transform, albumentations.Keyworded):
        transform = transform.transform
    own = vars(transform)
    replaced = (getattr(type(transform), name, None) for name in own)
    has_hook = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(has_hook) or any(callable(it) or isinstance(it, dict) for it in replaced)


def swap_for(transforms: Sequence[Any], given: Any) -> TransformSwap | None:
    """What can replace the first of `transforms`, whose input is `given`, if anything can."""
    for library in (torchvision_transforms, timm, albumentations_transforms):
        # ppa's op may lack an option, and another version of the library an attribute.
        with contextlib.suppress(NoMatchError, SpecError, AttributeError):
            swap: TransformSwap = library.swap_for(transforms, given, _ops_for)
            return None if any(map(is_altered, transforms[: swap.length])) else swap
    return None


def _ops_for(transforms: Any, given: Any) -> list[Stage]:
    """The ops for transforms that may or may not run, so each must keep the image's type."""
    ops: list[Stage] = []
    for transform in flatten_transforms(list(transforms)):
        swap = swap_for([transform], given)
        if not swap or not isinstance(swap.op, PixelOp | Choice):
            raise NoMatchError
        require(not isinstance(swap.op, Grayscale) or swap.op.channels == channel_count(given))
        ops.append(swap.op)
    return ops


def mixing_op(transform: Any) -> Stage | None:
    """The batch stage that can replace a library's MixUp or CutMix, if it is one."""
    for library in (torchvision_transforms, timm):
        with contextlib.suppress(NoMatchError, SpecError, AttributeError):
            op: Stage = library.mixing_op(transform)
            return None if is_altered(transform) else op
    return None


def has_fixed_output_mode(transform: Any) -> bool:
    """Whether images of one PIL mode are sure to come out of it in one mode."""
    return torchvision.has_fixed_output_mode(transform) or bool(timm.class_name(transform))
