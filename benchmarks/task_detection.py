"""Detection for `tasks.py`: COCO's photographs and boxes, and v2 on `CocoDetection`."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

COPIES = 40


def make_data(shared_data: Path, folder: Path, times: int = 1) -> Path:
    """Each annotated photograph many times over. v2's own code fails on one with no object."""
    coco = json.loads((shared_data / "coco/instances.json").read_text())
    (folder / "images").mkdir(parents=True)
    images, annotations = list[dict[str, Any]](), list[dict[str, Any]]()
    for image in coco["images"]:
        own = [it for it in coco["annotations"] if it["image_id"] == image["id"]]
        own = [it for it in own if not it["iscrowd"]]
        first = folder / "images" / f"{len(images)}.jpg"
        for copy in range(COPIES * times if own else 0):
            name = f"{len(images)}.jpg"
            if copy:
                os.link(first, folder / "images" / name)
            else:
                shutil.copyfile(shared_data / "coco/images" / image["file_name"], first)
            for it in own:
                annotations.append(it | {"id": len(annotations) + 1, "image_id": len(images)})
            images.append(image | {"id": len(images), "file_name": name})
    listed = coco | {"images": images, "annotations": annotations}
    (folder / "instances.json").write_text(json.dumps(listed))
    return folder / "instances.json"


def _as_tuples(items: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*items, strict=True))


def stock_loader(data: Path, batch_size: int, workers: int) -> DataLoader:
    transforms = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomShortestSize(list(range(480, 801, 32)), 1333),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
    )
    coco = CocoDetection(data.parent / "images", str(data), transforms=transforms)
    dataset = wrap_dataset_for_transforms_v2(coco, target_keys=["boxes", "labels"])
    options = {"num_workers": workers, "persistent_workers": True, "collate_fn": _as_tuples}
    return DataLoader(dataset, batch_size, True, **options)
