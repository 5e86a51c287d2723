"""Converts a batch's images to a dtype and layout: in the engine if it can, else with torch."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ppa import flags
from ppa.engine.fused import FusedImageOps
from ppa.engine.steps import Sample
from ppa.errors import InputError, unknown_name_text
from ppa.ops.image_kernel import ImageFormat
from ppa.pipeline.fields import Fields, ImageTensor, Unknown
from ppa.pipeline.video import VideoTensor
from ppa.pytorch.batch_tensors import BatchPath, BatchTensors
from ppa.pytorch.find_images import TensorAtPath, find_images, name_of

DTYPES = ("float32", "float16", "bfloat16", "uint8")
_NAME_THEM = 'Name the images with image_fields, such as image_fields=["{}"].'


class ImageConverter:
    """Gives a batch's images the loader's `dtype` and `channels_last`, on the CPU or device."""

    def __init__(
        self,
        dtype: str | torch.dtype,
        channels_last: bool,
        normalize_on: str | None,
        device: torch.device,
        image_fields: str | int | Sequence[str | int] | None = None,
    ) -> None:
        self._name = flags.parse_choice("dtype", str(dtype).removeprefix("torch."), DTYPES)
        self._channels_last, self._device = bool(channels_last), device
        self._insists = self._name == "uint8" or normalize_on == "device"
        default = "device" if device.type == "cuda" else "cpu"
        where = flags.parse_choice("normalize_on", normalize_on or default, ("cpu", "device"))
        # Bytes are a quarter as much to write and to copy. NumPy has no bfloat16.
        made = "uint8" if where == "device" else self._name.replace("bfloat16", "float32")
        self.engine_format = ImageFormat(made, self._channels_last)
        named = [image_fields] if isinstance(image_fields, str | int) else image_fields
        self._named = None if named is None else [str(name) for name in named]
        self._formatted: list[str] = []
        self._factors: dict[str, torch.Tensor] = {}
        self._is_image: dict[str, bool] = {}
        """For the fields whose types the pipeline knows."""
        self._latest = weakref.WeakValueDictionary[str, torch.Tensor]()
        """Those fields of the batch under way, by which they are known again in its structure."""
        self._warned = False

    def expect(self, formatted: Mapping[str, FusedImageOps], types: Fields | None = None) -> None:
        """Take note of the fields that the engine makes in `engine_format`, and of all types."""
        known = {name: it for name, it in (types or {}).items() if not isinstance(it, Unknown)}
        self._is_image = {
            name: isinstance(kind, ImageTensor | VideoTensor) for name, kind in known.items()
        }
        self._is_image |= dict.fromkeys(formatted, True)
        left_out = any(is_image and it not in formatted for it, is_image in self._is_image.items())
        if self._insists and (left_out or not formatted):
            raise _no_bytes()
        self._formatted = list(formatted)
        for name, ops in formatted.items():
            if ops.normalize and self.engine_format.dtype == "uint8" != self._name:
                factors = torch.from_numpy(ops.normalize.scale_and_bias(ops.output.channels or 0))
                self._factors[name] = factors.view(2, -1, *[1] * len(ops.shape[1:])).to(
                    self._device
                )

    def finished(self, fields: Sample) -> Sample:
        """The engine's fields, once they are on the device, with their channels on axis 1."""
        fields = dict(fields)
        for name in self._formatted:
            if self._channels_last:
                fields[name] = fields[name].movedim(-1, 1)
            if name in self._factors:  # in two steps, which round as the engine does
                scale, bias = self._factors[name]
                fields[name] = fields[name].mul(scale).add_(bias)
        if self._converts:
            known = ((name, fields.get(name)) for name in self._is_image)
            self._latest.update({name: it for name, it in known if isinstance(it, torch.Tensor)})
        return fields

    @property
    def _converts(self) -> bool:
        return self._name != "float32" or self._channels_last

    def converted(self, batch: Any) -> Any:
        """The batch with its images, and nothing else, in the dtype and layout asked for."""
        if not self._converts:
            return batch
        contents = BatchTensors(batch)
        images = self._images_among(contents.found)
        paths = {path for path, _ in images}
        return contents.replaced(
            (tensor for _, tensor in images),
            lambda path, tensor: self._convert(path, tensor) if path in paths else tensor,
        )

    def _images_among(self, found: list[TensorAtPath]) -> list[TensorAtPath]:
        declared = {id(tensor): self._is_image[name] for name, tensor in self._latest.items()}
        if self._named is not None:
            images = [it for it in found if declared.get(id(it[1]))] + _named(found, self._named)
        else:
            images, doubtful = find_images(found, lambda tensor: declared.get(id(tensor)))
            if images and doubtful and not self._warned:
                self._warned = True
                paths = images[0][0], doubtful[0][0]
                depth = None if paths[0][:1] == paths[1][:1] else 1
                both = '", "'.join(name_of(path[:depth]) for path in paths)
                warnings.warn(
                    f"{_listed(doubtful)} may be an image or a target, so dtype and channels_last "
                    f"apply only to {_listed(images)}. {_NAME_THEM.format(both)}",
                    stacklevel=2,
                )
        if not images:
            example = name_of(found[0][0]) if found else "image"
            raise InputError(
                "dtype and channels_last apply to float images with their channels first, and "
                f"this batch shows none: it has {_listed(found) or 'no tensor'}. End the pipeline "
                f"in normalize, or leave both out. Or: {_NAME_THEM.format(example)}"
            )
        return images

    def _convert(self, path: BatchPath, image: torch.Tensor) -> torch.Tensor:
        dtype = image.dtype if self._name == "float32" else getattr(torch, self._name)
        if dtype != image.dtype and self._name == "uint8":
            raise _no_bytes()
        if dtype != image.dtype and not image.is_floating_point():
            raise InputError(
                f"{_listed([(path, image)])} has not been scaled to floats, so dtype={self._name} "
                "can't apply to it. Normalise it in the pipeline, or leave dtype out."
            )
        if not self._channels_last:
            return image.to(dtype)
        if image.ndim not in (3, 4, 5) or image.layout != torch.strided or image.is_nested:
            raise InputError(
                f"{_listed([(path, image)])} is not a dense tensor of 3 to 5 axes, which "
                "channels_last needs. Leave channels_last out."
            )
        if image.ndim == 3:
            strides = 1, image.shape[2] * len(image), len(image)
            laid_out = torch.empty_strided(image.shape, strides, dtype=dtype, device=image.device)
            return laid_out.copy_(image).as_subclass(type(image))
        layout = torch.channels_last if image.ndim == 4 else torch.channels_last_3d
        # Without a copy, `to` leaves a tensor that is merely close to that layout as it is.
        is_laid_out = image.is_contiguous(memory_format=layout)
        return image.to(dtype, memory_format=layout, copy=not is_laid_out)


def _named(found: list[TensorAtPath], names: list[str]) -> list[TensorAtPath]:
    """The tensors at or below these paths."""
    chosen = []
    for name in names:
        below = [it for it in found if f"{name_of(it[0])}.".startswith(f"{name}.")]
        if not below:
            known = (name_of(path) for path, _ in found)
            raise InputError(unknown_name_text("image_fields:", name, known))
        chosen += below
    return chosen


def _listed(found: list[TensorAtPath]) -> str:
    def described(path: BatchPath, tensor: torch.Tensor) -> str:
        shape = "nested" if tensor.is_nested else "×".join(map(str, tensor.shape))
        where = "batch" + "".join(f"[{step!r}]" for step in path)
        return f"{where} ({str(tensor.dtype).removeprefix('torch.')} {shape})"

    return ", ".join(described(*it) for it in found[:4]) + (" and more" if found[4:] else "")


def _no_bytes() -> InputError:
    return InputError(
        "uint8 images need a pipeline that ends in normalize, flips and crops that don't "
        "pad, at a fixed size, with normalize online, and no erasing, batch stage or collate "
        "function of yours. "
        "Split before normalize, or leave dtype and normalize_on out."
    )
