"""torchvision: `ImageFolder`, `Compose`, and the transforms that ppa's ops can replace."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import folder, vision

from ppa.errors import SpecError
from ppa.ops import color, geometry, normalize, resizing
from ppa.pipeline.definitions import Stage
from ppa.pipeline.sources import FileList
from ppa.pytorch.from_torch.libraries.torch import DatasetPart

_RUN_OTHER_CODE = ("Lambda", "RandomApply", "RandomChoice", "RandomOrder")


def is_image_folder(dataset: Any) -> bool:
    """Whether it is an `ImageFolder` so ordinary that ppa can read its files in its place."""
    usual = getattr(type(dataset), "__getitem__", None) is folder.DatasetFolder.__getitem__
    if not usual or dataset.loader not in (folder.default_loader, folder.pil_loader):
        return False
    kinds = {type(label) for _, label in dataset.samples}
    return len(kinds) == 1 and (int in kinds or issubclass(kinds.pop(), np.integer))


def list_files(parts: Sequence[DatasetPart], classes: list[str]) -> FileList:
    """The files and labels that are taken from some `ImageFolder`s, as a source."""
    root = os.path.commonpath([os.path.abspath(dataset.root) for dataset, _ in parts])
    listed = (dataset.samples[index] for dataset, indices in parts for index in indices)
    inside = os.path.join(root, "")
    samples = [(os.path.abspath(path).removeprefix(inside), int(n)) for path, n in listed]
    return FileList(path=root, samples=samples, classes=classes)


def open_rgb(data: bytes) -> Image.Image:
    """Decodes an image file as `ImageFolder` does. Stores' fingerprints hold this name."""
    return Image.open(io.BytesIO(data)).convert("RGB")


def update_joint_transform(dataset: Any, transform: Any) -> None:
    """Passes a new `transform` on to `transforms`, where a `VisionDataset` also keeps it."""
    if isinstance(joint := getattr(dataset, "transforms", None), vision.StandardTransform):
        dataset.transforms = vision.StandardTransform(transform, joint.target_transform)


def sequence_members(transform: Any) -> Any:
    """The transforms of a `Compose`, v1 or v2. None for anything else."""
    return transform.transforms if class_name(transform) == "Compose" else None


def has_fixed_output_mode(transform: Any) -> bool:
    """Whether images of one PIL mode are sure to come out of it in one mode."""
    return class_name(transform) not in ("", *_RUN_OTHER_CODE)


def class_name(transform: Any) -> str:
    """The class name of a torchvision transform, v1 or v2. Empty for others, and for subclasses."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.") else ""


def _holds_pixels(value: Any) -> bool:
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "L")
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.ndim == 3


def _size(size: Any) -> Any:
    return size if isinstance(size, int) else (size[0] if len(size) == 1 else tuple(size))


def _filter(transform: Any, given: Any) -> str:
    name = str(getattr(transform.interpolation, "value", transform.interpolation))
    # On tensors, only this one is within a level of Pillow's.
    if isinstance(given, Image.Image) or (name == "bilinear" and transform.antialias):
        return name
    return "unlike ours"  # which no op accepts, so nothing is swapped


def _zero_padding(crop: Any) -> int | None:
    padding = crop.padding or 0
    widths = {padding} if isinstance(padding, int) else set(padding)
    plain = not crop.pad_if_needed and crop.padding_mode == "constant" and crop.fill == 0
    return widths.pop() if plain and len(widths) == 1 else None


def _op(transform: Any, given: Any) -> Stage | None:
    name, pixels = class_name(transform), _holds_pixels(given)
    if name == "CenterCrop":
        return geometry.CenterCrop(size=_size(transform.size))
    if name == "RandomCrop":
        return geometry.RandomCrop(size=_size(transform.size), padding=_zero_padding(transform))
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        return geometry.RandomFlip(p=float(transform.p), direction=name[6:-4].lower())
    if name == "Resize" and pixels and transform.max_size is None:
        return resizing.Resize(size=_size(transform.size), interpolation=_filter(transform, given))
    if name == "RandomResizedCrop" and pixels:
        ranges = {key: tuple(map(float, getattr(transform, key))) for key in ("scale", "ratio")}
        size, interpolation = _size(transform.size), _filter(transform, given)
        return resizing.RandomResizedCrop(size=size, interpolation=interpolation, **ranges)
    if name == "Grayscale" and isinstance(given, Image.Image):
        return color.Grayscale(channels=transform.num_output_channels)
    return None


def _scales_to_floats(transform: Any) -> bool:
    """Whether it divides 8-bit pixels by 255."""
    name = class_name(transform)
    scales = name == "ConvertImageDtype" or (name == "ToDtype" and transform.scale)
    return name == "ToTensor" or (scales and transform.dtype == torch.float32)


def swap_for(transforms: Sequence[Any], given: Any) -> tuple[Stage | None, int]:
    """The op that can replace the first of `transforms`, and how many of them it replaces.

    `given` is the first one's input. A transform that only changes the pixels' type needs no op.
    """
    first, pixels = transforms[0], _holds_pixels(given)
    if class_name(first) in (("ToImage", "PILToTensor") if pixels else ("ToPureTensor",)):
        return None, 1
    try:
        if pixels and _scales_to_floats(first):
            if len(transforms) == 1 or class_name(transforms[1]) != "Normalize":
                return normalize.Normalize(), 1
            mean = torch.as_tensor(transforms[1].mean, dtype=torch.float64)
            std = torch.as_tensor(transforms[1].std, dtype=torch.float64)
            return normalize.Normalize(mean=mean.flatten().tolist(), std=std.flatten().tolist()), 2
        op = _op(first, given)
    except SpecError:  # an option that ours does not have
        return None, 0
    return op, int(op is not None)
