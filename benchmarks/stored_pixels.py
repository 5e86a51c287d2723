"""Decoded photographs in one flat file, for the loaders that have no format of their own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets.folder import pil_loader


def decode(path: Path, resizes: bool) -> np.ndarray:
    """What ppa's best split stores: the pixels, with a shorter side of 256 if it `resizes`."""
    picture = pil_loader(path)
    return np.array(transforms.Resize(256)(picture) if resizes else picture)


def channels_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


def write_pixels(paths: list[Path], folder: Path, resizes: bool) -> None:
    folder.mkdir(exist_ok=True)
    index = []
    with open(folder / "pixels", "wb") as file:
        for path in paths:
            pixels = decode(path, resizes)
            index.append((file.tell(), *pixels.shape[:2]))
            file.write(pixels)
    np.save(folder / "index.npy", index)


class StoredPixels(Dataset):
    """Pairs of a transformed H×W×3 array and a label, from what `write_pixels` wrote.

    If `mapped`, an array is a view of the page cache, so a crop touches only its own rows.
    Otherwise it takes one read, which suits a cold file, and leaves the file free to be evicted.
    """

    def __init__(
        self, folder: Path, transform: Callable[[np.ndarray], Any], mapped: bool = True
    ) -> None:
        self.path, self.transform = folder / "pixels", transform
        self.index = np.load(folder / "index.npy").tolist()
        # Writable, since torch warns of arrays that are not.
        self.mapping = np.asarray(np.memmap(self.path, mode="c")) if mapped else None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Any, int]:
        start, height, width = self.index[position]
        size = height * width * 3
        if self.mapping is None:
            flat = np.fromfile(self.path, np.uint8, size, offset=start)
        else:
            flat = self.mapping[start : start + size]
        return self.transform(flat.reshape(height, width, 3)), 0
