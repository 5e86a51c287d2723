"""timm's datasets and loaders: what `create_dataset` and `create_loader` make."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import folder

from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.timm import class_name


@dataclass(frozen=True)
class AugmentationSplits:
    """Gives an image as it is and then augmented copies, as `AugMixDataset` does."""

    augment: Any
    normalize: Any
    count: int

    def __call__(self, image: Any) -> tuple[Any, ...]:
        clean = self.normalize(image)
        return clean, *(self.normalize(self.augment(image)) for _ in range(self.count - 1))


def plain_dataset(dataset: Any) -> Any:
    """An `ImageFolder` with the items of timm's dataset of a folder. None for any other dataset."""
    if class_name(dataset) == "AugMixDataset" and dataset.normalize is not None:
        if (plain := plain_dataset(dataset.dataset)) is not None:
            splits = AugmentationSplits(dataset.augmentation, dataset.normalize, dataset.num_splits)
            plain.transform = transforms.Compose([plain.transform, splits])
        return plain
    if class_name(dataset) != "ImageDataset" or class_name(dataset.reader) != "ReaderImageFolder":
        return None
    has_features = getattr(dataset, "additional_features", None) is not None
    if dataset.load_bytes or dataset.input_img_mode != "RGB" or has_features:
        return None
    plain, reader = object.__new__(folder.ImageFolder), dataset.reader  # which lists no folder
    plain.root, plain.samples, plain.loader = reader.root, reader.samples, folder.pil_loader
    plain.transform, plain.target_transform = dataset.transform, dataset.target_transform
    names = {number: name for name, number in reader.class_to_idx.items()}
    plain.classes = [names.get(number, str(number)) for number in range(max(names) + 1)]
    return plain


def only_seeds(worker_init: Any) -> bool:
    """Whether it is `create_loader`'s `worker_init_fn`, with no function of the user's in it."""
    return (
        isinstance(worker_init, functools.partial)
        and getattr(worker_init.func, "__module__", None) == "timm.data.loader"
        and isinstance(worker_init.keywords.get("worker_seeding"), str)
    )


def as_plain_loader(loader: Any) -> Any:
    """A `DataLoader` with another's settings, and without its class's way of iterating."""
    plain = object.__new__(data.DataLoader)
    vars(plain).update(vars(loader), _iterator=None)
    if class_name(loader) == "MultiEpochsDataLoader":  # which repeats its sampler for ever
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(plain).update({name: getattr(loader, name).sampler, "iterator": None})
        vars(plain)["sets_sampler_epoch"] = True  # and `Loader` then does so too
    return plain


@functools.lru_cache(16)
def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copied once, since a forked process can't read from a GPU."""
    return tensor.cpu()


@dataclass(frozen=True)
class Prefetcher:
    """A `PrefetchLoader`, which moves batches of bytes to a device, normalises and erases them."""

    timm_loader: Any

    @property
    def device(self) -> torch.device:
        return torch.device(self.timm_loader.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.timm_loader.img_dtype
        return dtype

    def on_cpu(self, batches: Iterable[Any] | None) -> Any:
        """A copy of the `PrefetchLoader` that works on these batches, and on the CPU."""
        other, cpu = copy.copy(self.timm_loader), torch.device("cpu")
        other.loader, (other.mean, other.std) = batches, self._mean_and_std
        vars(other).update(device=cpu, is_cuda=False, is_npu=False, stream=None)
        if other.random_erasing is not None:
            other.random_erasing = copy.copy(other.random_erasing)
            other.random_erasing.device = cpu
        return other

    def as_timed(self, batches: Iterable[Any]) -> Iterable[Any]:
        """The batches as a trial takes them. No trial includes the work of a GPU."""
        return self.on_cpu(batches) if self.device.type == "cpu" else batches

    def normalizing(self, transform: Any) -> Any:
        """The dataset's transform, ending as it does without a prefetcher. None if it can't."""
        from timm.data.transforms import MaybeToTensor

        *earlier, last = flatten_transforms(transform) or [None]
        if class_name(last) not in ("MaybePILToTensor", "ToNumpy"):
            return None
        mean, std = (it.flatten().double() / 255 for it in self._mean_and_std)
        normalize = transforms.Normalize(mean.tolist(), std.tolist())
        return transforms.Compose([*earlier, MaybeToTensor(), normalize])

    @property
    def _mean_and_std(self) -> tuple[torch.Tensor, torch.Tensor]:
        return _on_host(self.timm_loader.mean), _on_host(self.timm_loader.std)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets neither its workers nor what it holds on a GPU."""
        other = self.on_cpu(as_plain_loader(self.timm_loader.loader))
        other.device = self.device
        return Prefetcher, (other,)


@dataclass(frozen=True)
class PrefetchingCollate:
    """A collate function that is followed by the work of a `PrefetchLoader`, on the CPU."""

    collate: Any
    on_cpu: Any
    """From `Prefetcher.on_cpu`."""

    def __call__(self, items: list[Any]) -> Any:
        loader = copy.copy(self.on_cpu)
        loader.loader = [self.collate(items)]
        (batch,) = loader
        return batch
