"""Callables that adapt a user's transform to the fields of a pipeline.

Stores' fingerprints hold their names and their fields' names, so those must not change.
"""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

from ppa.ops.image_kernel import PIXELS, TENSORS, ImageKernel, NormalizingOp
from ppa.pipeline import fields
from ppa.pipeline.parsing import parse_stage
from ppa.pytorch.item_structure import ItemPath, map_leaves, value_at


def unchanged(*values: Any, **named: Any) -> Any:
    """The identity transform, for any number of positional or keyword arguments."""
    return named or (values[0] if len(values) == 1 else values)


def run_chain(calls: Iterable[Callable[[Any], Any]], value: Any) -> Any:
    """What the calls make of a value, one after the other."""
    return functools.reduce(lambda value, call: call(value), calls, value)


@dataclass(frozen=True)
class Nested:
    """Calls a transform on containers rebuilt from flat values, and flattens its result."""

    transform: Callable[..., Any]
    arguments: tuple[Any, ...]
    """With a `Leaf` for each value, in the order of `paths`."""
    paths: tuple[ItemPath, ...]

    def __call__(self, *values: Any) -> Any:
        remaining = iter(values)
        result = self.transform(*map_leaves(lambda _: next(remaining), self.arguments))
        result = (result,) if len(self.arguments) == 1 else result
        return unchanged(*(value_at(result, path) for path in self.paths))


@dataclass(frozen=True)
class Restoring:
    """Converts a ppa op's array to the dataset's own type, then calls a transform on it."""

    transform: Callable[[Any], Any]
    kind: type

    def __call__(self, array: np.ndarray) -> Any:
        if self.kind is Image.Image:
            return self.transform(Image.fromarray(array if array.shape[2] == 3 else array[:, :, 0]))
        if self.kind is np.ndarray:
            return self.transform(array)
        tensor = torch.from_numpy(array)
        tensor = tensor.permute(2, 0, 1) if array.dtype == np.uint8 else tensor
        return self.transform(tensor.as_subclass(self.kind))


def channels_last(image: torch.Tensor) -> np.ndarray:
    """A tensor of pixels as ppa's ops take them."""
    return image.permute(1, 2, 0).numpy()


@dataclass(frozen=True)
class OpsWithFallback:
    """Runs ppa's ops on an RGB or grey image, and on any other the transforms that they replace.

    It stands where a user's code decides each image's mode, and a later one may even them out.
    """

    ops: tuple[dict[str, Any], ...]
    """As a spec spells them."""
    transforms: tuple[Callable[[Any], Any], ...]
    kind: type
    """Of the transforms' input."""
    result_kind: type

    def __call__(self, image: Any, rng: np.random.Generator) -> Any:
        is_tensor = isinstance(image, torch.Tensor) and image.ndim == 3
        pixels = channels_last(image) if is_tensor else image
        pixels = fields.Image.convert(pixels) if isinstance(image, self.kind) else None
        if (
            pixels is None
            or (self.kind is np.ndarray and pixels.shape[2] != 3)
            or _is_turned(image)
        ):
            return run_chain(self.transforms, image)
        kernel, counts = _kernel_for(json.dumps(self.ops))
        made = kernel.apply(pixels, {name: rng.random((1, n)) for name, n in counts.items()})
        assert made is not None  # only an op after normalising can refuse an image
        result = Restoring(unchanged, self.result_kind)(made)
        if isinstance(result, Image.Image):
            result.info = image.info.copy()
        return result


def _is_turned(image: Any) -> bool:
    """Whether it has an EXIF rotation, which only some transforms pass on to a later one."""
    try:
        has_tags = isinstance(image, Image.Image) and image.info
        return bool(has_tags and image.getexif().get(ExifTags.Base.Orientation, 1) != 1)
    except Exception:  # damaged tags are the originals' to deal with too
        return True


def is_adapter(call: Any) -> bool:
    """Whether a `python` stage's function stands in for no transform that runs as it is."""
    return isinstance(call, OpsWithFallback) or call is channels_last or call is unchanged


@functools.cache  # here, since an attribute would enter the fingerprint
def _kernel_for(specs: str) -> tuple[ImageKernel, dict[str, int]]:
    """The kernel of these ops, and each stage's number of draws."""
    ops = [parse_stage(spec) for spec in json.loads(specs)]
    kernel = ImageKernel(ops, TENSORS if isinstance(ops[-1], NormalizingOp) else PIXELS)
    return kernel, {stage.name: stage.draws for stage in kernel.pixel_stages}
