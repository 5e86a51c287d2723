"""Segmentation for `tasks.py`: COCO's photographs with palette masks, and the usual v2 code."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from epochs import MEAN, STD
from PIL import Image
from pycocotools import mask as coco_masks
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

COPIES, CROP = 40, 480


def make_data(shared_data: Path, folder: Path, times: int = 1) -> Path:
    """Each photograph and its mask many times over, as links."""
    coco = json.loads((shared_data / "coco/instances.json").read_text())
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for image in coco["images"]:
        size = image["height"], image["width"]
        classes = np.zeros(size, np.uint8)
        for it in coco["annotations"]:
            if it["image_id"] == image["id"] and not it["iscrowd"]:
                runs = coco_masks.merge(coco_masks.frPyObjects(it["segmentation"], *size))
                classes[coco_masks.decode(runs) == 1] = it["category_id"]
        mask = Image.fromarray(classes)
        mask.putpalette(np.random.default_rng(0).bytes(768))
        photo, first = shared_data / "coco/images" / image["file_name"], f"{image['id']}-0"
        (folder / f"images/{first}.jpg").write_bytes(photo.read_bytes())
        mask.save(folder / f"masks/{first}.png")
        for copy in range(1, COPIES * times):
            for path in (f"{folder}/images/{{}}.jpg", f"{folder}/masks/{{}}.png"):
                os.link(path.format(first), path.format(f"{image['id']}-{copy}"))
    return folder


def _pad_if_smaller(image: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    height, width = image.shape[-2:]
    if min(height, width) >= CROP:
        return image, mask
    padding = [0, 0, max(CROP - width, 0), max(CROP - height, 0)]
    return v2.functional.pad(image, padding), v2.functional.pad(mask, padding, fill=255)


class Pairs(Dataset):
    """It keeps the pixels 8-bit and in tensors until the end, as torchvision advises for speed."""

    def __init__(self, folder: Path) -> None:
        self.images, self.masks = sorted((folder / "images").iterdir()), folder / "masks"
        dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}
        self.transforms = v2.Compose(
            [
                v2.RandomResize(260, 1041),
                v2.RandomHorizontalFlip(),
                _pad_if_smaller,
                v2.RandomCrop(CROP),
                v2.ToDtype(dtypes, scale=True),
                v2.Normalize(MEAN, STD),
                v2.ToPureTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        path = self.images[index]
        image = tv_tensors.Image(decode_image(str(path), "RGB"))
        mask = tv_tensors.Mask(np.array(Image.open(self.masks / f"{path.stem}.png")))
        return self.transforms(image, mask)


def stock_loader(data: Path, batch_size: int, workers: int) -> DataLoader:
    return DataLoader(Pairs(data), batch_size, True, num_workers=workers, persistent_workers=True)
