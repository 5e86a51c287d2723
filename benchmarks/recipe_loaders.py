"""The loaders that `recipes.py` times. Each imports only its own library, as memory is compared."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from augmentations import with_torchvision
from augmentations.composition import Transform, collate_function, mixing
from augmentations.definitions import RECIPES, Recipe
from epochs import Epochs, dataloader_epochs, normalizing, ppa_epochs, shuffled_dataloader
from stored_pixels import StoredPixels
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder

import ppa


@dataclass(frozen=True)
class Work:
    recipe_name: str
    photos: str
    pixels: str
    """The folder of the pixels that the peers read."""
    store: str | None
    """ppa's store of the same pixels."""
    batch_size: int
    workers: int
    passes: int

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.recipe_name]

    def dataloader(self, dataset: Dataset) -> DataLoader:
        collate = collate_function(self.recipe)
        return shuffled_dataloader(
            dataset, self.batch_size, self.workers, self.passes, collate_fn=collate
        )

    def original(self) -> DataLoader:
        return self.dataloader(ImageFolder(self.photos, with_torchvision.original(self.recipe)))


def _ppa(work: Work, store: str | None) -> Epochs:
    pipeline = ppa.from_torch(work.original(), quiet=True)
    return ppa_epochs(ppa.Loader(pipeline, store, workers=work.workers), 0)


def _dataloader_pixels(work: Work) -> Epochs:
    pixels = StoredPixels(Path(work.pixels), with_torchvision.pil_on_pixels(work.recipe))
    return dataloader_epochs(work.dataloader(pixels), 0)


def _sending_bytes(work: Work, transform_of: Callable[[Recipe], Transform]) -> Epochs:
    pixels = StoredPixels(Path(work.pixels), transform_of(work.recipe))
    loader = shuffled_dataloader(pixels, work.batch_size, work.workers, work.passes, drop_last=True)
    return mixing(work.recipe, normalizing(dataloader_epochs(loader, 0)))


def _albumentations(work: Work) -> Epochs:
    from augmentations import with_albumentations

    return _sending_bytes(work, with_albumentations.on_pixels)


def _dali(work: Work) -> Epochs:
    from augmentations import with_dali

    sizes = work.batch_size, work.workers, work.passes
    # It has no MixUp or CutMix, so timm's runs in this thread, while DALI's go on.
    return mixing(work.recipe, with_dali.on_pixels(work.recipe, Path(work.pixels), *sizes))


PEERS: dict[str, Callable[[Work], Epochs]] = {
    "dataloader_pixels": _dataloader_pixels,
    "albumentations": _albumentations,
    "torchvision_v2": lambda work: _sending_bytes(work, with_torchvision.v2_on_pixels),
    "dali": _dali,
}
LOADERS: dict[str, Callable[[Work], Epochs]] = {
    "dataloader": lambda work: dataloader_epochs(work.original(), 0),
    **PEERS,
    "ppa_none": lambda work: _ppa(work, None),
    "ppa_best": lambda work: _ppa(work, work.store),
    "ppa_best_again": lambda work: _ppa(work, work.store),
}


def open_epochs(loader: str, **fields: Any) -> Epochs:
    return LOADERS[loader](Work(**fields))
