"""torchvision: `ImageFolder` and `Compose`."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torchvision.datasets import CocoDetection, folder, vision

from ppa.pipeline.sources import FileList
from ppa.pytorch.from_torch.libraries.swaps import class_name_in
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


def has_images_without_objects(dataset: Any, indices: np.ndarray) -> bool:
    """Whether it is COCO wrapped for v2, whose targets then lack keys, however rarely."""
    is_wrapped = type(dataset).__name__.startswith("Wrapped") and hasattr(dataset, "_wrapper")
    if not (is_wrapped and isinstance(dataset, CocoDetection)):
        return False
    ids, objects = dataset.ids, dataset.coco.imgToAnns
    return not all(objects.get(ids[index]) for index in indices.tolist())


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
    return class_name_in("torchvision.transforms", transform)
