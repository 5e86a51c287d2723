"""Tells a batch's images from its other tensors, such as targets and flow fields."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppa.pytorch.batch_tensors import BatchPath

TensorAtPath = tuple[BatchPath, torch.Tensor]

_IMAGE_WORD = re.compile(r"(image|img|video|frame|clip|view|crop|photo|rgb)s?")
_OTHER_WORD = re.compile(
    r"(target|label|gt|y|mask|seg|segmentation|flow|depth|disparity|normal|heatmap|weight|noise"
    r"|latent|feature|embed|embedding|logit)s?"
)
_FLOW_CHANNELS, _COLOUR_CHANNELS = 2, 3


def name_of(path: BatchPath) -> str:
    return ".".join(map(str, path))


def _channels(tensor: torch.Tensor) -> int:
    """The number of channels, which videos have before or after their frames."""
    if tensor.ndim < 5:
        return tensor.shape[-3]
    either = tensor.shape[1:3]
    return _COLOUR_CHANNELS if _COLOUR_CHANNELS in either else min(either)


def _by_class(tensor: torch.Tensor) -> bool | None:
    kinds: Any = sys.modules.get("torchvision.tv_tensors")
    if kinds and isinstance(tensor, kinds.TVTensor):
        return isinstance(tensor, kinds.Image | kinds.Video)
    numbers = tensor.is_floating_point() or tensor.dtype in (torch.uint8, torch.uint16)
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return None if numbers and dense and tensor.ndim in (3, 4, 5) else False


def _by_name(path: BatchPath, tensor: torch.Tensor) -> bool | None:
    """The last word decides, as in `left_image` and `image_mask`. `target_image` is unclear."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name_of(path)).lower()
    *before, last = re.findall("[a-z]+", spaced.replace("pixel_values", "image")) or [""]
    if _OTHER_WORD.fullmatch(last):
        return False
    fits = _is_shaped_as_images(path, tensor) or last in ("image", "images")
    is_image = fits and _IMAGE_WORD.fullmatch(last) and not any(map(_OTHER_WORD.fullmatch, before))
    return True if is_image else None


def _is_shaped_as_images(path: BatchPath, tensor: torch.Tensor) -> bool:
    """Three axes are one image only in a list of them, as in a batch for detection."""
    listed = len(path) > 1 and isinstance(path[-1], int)
    return tensor.ndim > 3 or (listed and len(tensor) in (1, _COLOUR_CHANNELS))


def find_images(
    found: Sequence[TensorAtPath], declared: Callable[[torch.Tensor], bool | None]
) -> tuple[list[TensorAtPath], list[TensorAtPath]]:
    """A batch's images, and the tensors that look like them but may be targets.

    It goes by what the pipeline declares, then by classes, then by names. If none of those shows an
    image, the model's input is taken to come first, as in `(input, target)`.
    """
    images, unclear = list[TensorAtPath](), list[TensorAtPath]()
    for path, tensor in found:
        said = declared(tensor), _by_class(tensor), _by_name(path, tensor)
        is_image = next((it for it in said if it is not None), None)
        if is_image:
            images.append((path, tensor))
        elif is_image is None and _is_shaped_as_images(path, tensor):
            unclear.append((path, tensor))
    if unclear and not images:
        first = unclear[0][0][:1]
        if not first or first == (0,) or isinstance(first[0], str):
            inputs = (it for it in unclear if it[0][:1] == first)
            images = [it for it in inputs if _channels(it[1]) != _FLOW_CHANNELS]
    images = [it for it in images if it[1].is_floating_point()] or images  # past a raw copy
    alike = {_COLOUR_CHANNELS, *(_channels(it) for _, it in images if it.ndim >= 3)}
    taken = {path for path, _ in images}
    others = (it for it in unclear if it[0] not in taken and it[1].is_floating_point())
    return images, [it for it in others if _channels(it[1]) in alike]
