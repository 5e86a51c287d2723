"""Other loaders on the same work, each set up as its own manual advises.

Each function prepares its data under `folder`, and returns what gives an epoch of images.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import jpegs_in
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # or importing it asks the internet

BATCH_SIZE = 64
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Work:
    pipeline: str
    data: Path
    folder: Path
    workers: int

    @property
    def paths(self) -> list[Path]:
        return jpegs_in(self.data)

    @property
    def resizes(self) -> bool:
        """Whether a fixed resize comes before the crop."""
        return self.pipeline == "images"


@dataclass(frozen=True)
class Epochs:
    run: Callable[[], Iterable[torch.Tensor]]
    settle: Callable[[], object] = lambda: None
    """Takes the batches that were made while nobody was timing."""
    release: Callable[[], object] = lambda: None
    """Lets go of files that its workers have mapped, so that they can be evicted."""


def stock_transform(resizes: bool) -> transforms.Compose:
    """Cropping comes before converting, as people write it, and as is faster for torchvision."""
    crop = [transforms.Resize(256), transforms.RandomCrop(224)]
    finish = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    first = crop if resizes else [transforms.RandomResizedCrop(224)]
    return transforms.Compose([*first, transforms.RandomHorizontalFlip(), *finish])


def _tensor_transform(work: Work, stored_pixels: bool) -> v2.Compose:
    """torchvision's fastest path: uint8 until the end, and planes once the image is small."""
    crop = [*[v2.Resize(256)] * (not stored_pixels), v2.RandomCrop(224)]
    first = crop if work.resizes else [v2.RandomResizedCrop(224)]
    finish = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return v2.Compose([*first, torch.Tensor.contiguous, v2.RandomHorizontalFlip(), *finish])


def _pixels(resizes: bool, path: Path) -> np.ndarray:
    """What ppa's best split stores."""
    picture = pil_loader(path)
    return np.array(transforms.Resize(256)(picture) if resizes else picture)


def _channels_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


class Photos(Dataset):
    """What `ImageFolder` does, for a folder that has no class folders."""

    def __init__(self, paths: list[Path], transform: Callable[[Any], Any]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": self.transform(pil_loader(self.paths[index])), "label": 0}


def dataloader(work: Work) -> Epochs:
    photos = Photos(work.paths, stock_transform(work.resizes))
    loader = DataLoader(photos, BATCH_SIZE, True, num_workers=work.workers, persistent_workers=True)
    return Epochs(lambda: (batch["image"] for batch in loader))


def dali(work: Work) -> Epochs:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=work.workers, device_id=None, seed=0)
    def define() -> Any:
        files = [str(path) for path in work.paths]
        data, labels = fn.readers.file(files=files, shuffle_after_epoch=True)
        linear, place = {"interp_type": types.INTERP_LINEAR, "antialias": True}, {}
        if work.resizes:
            images = fn.resize(fn.decoders.image(data), resize_shorter=256, **linear)
            place = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
        else:  # which decodes only the crop's region
            images = fn.decoders.image_random_crop(
                data, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3], num_attempts=10
            )
            images = fn.resize(images, resize_x=224, resize_y=224, **linear)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return labels, fn.crop_mirror_normalize(
            images,
            crop=(224, 224),
            mean=mean,
            std=std,
            mirror=fn.random.coin_flip(),
            dtype=types.FLOAT,
            output_layout="CHW",
            **place,
        )

    pipeline, steps = define(), -(-len(work.paths) // BATCH_SIZE)

    def batches(count: int) -> Iterator[torch.Tensor]:
        return (torch.from_dlpack(pipeline.run()[1].as_tensor()) for _ in range(count))

    return Epochs(functools.partial(batches, steps), settle=lambda: list(batches(3)))


def ffcv_pixels(work: Work) -> Epochs:
    from ffcv import fields
    from ffcv import transforms as ops
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    path = str(work.folder / "pixels.beton")
    layout = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
    writer = DatasetWriter(path, layout, page_size=1 << 25, num_workers=1)
    writer.from_indexed_dataset([(_pixels(work.resizes, it), 0) for it in work.paths])
    # It has no plain random crop. The nearest is a square of about that area, which it resamples.
    window = {"scale": (0.55, 0.55), "ratio": (1, 1)} if work.resizes else {}
    image = [
        decoders.RandomResizedCropRGBImageDecoder((224, 224), **window),
        ops.RandomHorizontalFlip(),
        ops.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32),
        ops.ToTensor(),
        ops.ToTorchImage(),
    ]
    loader = Loader(
        path,
        BATCH_SIZE,
        work.workers,
        os_cache=True,
        order=OrderOption.RANDOM,
        drop_last=False,
        pipelines={"image": image, "label": [decoders.IntDecoder(), ops.ToTensor()]},
    )
    return Epochs(lambda: (images for images, _ in loader))


def _litdata_item(work: Work, stored_pixels: bool, path: Path) -> dict[str, Any]:
    image = _pixels(work.resizes, path) if stored_pixels else path.read_bytes()
    return {"image": image, "label": 0}


def _decoded(data: bytes) -> torch.Tensor:
    import simplejpeg

    return _channels_first(simplejpeg.decode_jpeg(data))


def litdata(work: Work, stored_pixels: bool) -> Epochs:
    import litdata as ld

    item = functools.partial(_litdata_item, work, stored_pixels)
    ld.optimize(
        item, work.paths, str(work.folder), chunk_bytes="64MB", num_workers=1, start_method="fork"
    )
    opened = _channels_first if stored_pixels else _decoded
    transform = _tensor_transform(work, stored_pixels)

    class Transformed(ld.StreamingDataset):
        def __getitem__(self, index: Any) -> dict[str, Any]:
            sample = super().__getitem__(index)
            return {**sample, "image": transform(opened(sample["image"]))}

    loader = ld.StreamingDataLoader(
        Transformed(str(work.folder), shuffle=True),
        batch_size=BATCH_SIZE,
        num_workers=work.workers,
        persistent_workers=True,
    )

    def release() -> None:
        loader._iterator._shutdown_workers()
        loader._iterator = None

    return Epochs(lambda: (batch["image"] for batch in loader), release=release)


def webdataset(work: Work, stored_pixels: bool) -> Epochs:
    import webdataset as wds

    ending, paths = "npy" if stored_pixels else "jpeg", work.paths
    each = -(-len(paths) // (4 * work.workers))  # so that the workers get equal shares
    with wds.ShardWriter(str(work.folder / "%03d.tar"), maxcount=each, verbose=0) as writer:
        for number, path in enumerate(paths):
            image = _pixels(work.resizes, path) if stored_pixels else path.read_bytes()
            writer.write({"__key__": f"{number:06d}", ending: image, "cls": 0})
    shards = sorted(map(str, work.folder.glob("*.tar")))
    opened = _channels_first if stored_pixels else _decoded
    transform = _tensor_transform(work, stored_pixels)
    dataset = (
        wds.WebDataset(shards, shardshuffle=100)
        .shuffle(100)
        .decode()
        .to_tuple(ending, "cls")
        .map_tuple(lambda image: transform(opened(image)), int)
    )
    # Batching here and not in the dataset stacks straight into shared memory.
    loader = DataLoader(dataset, BATCH_SIZE, num_workers=work.workers, persistent_workers=True)
    return Epochs(lambda: (images for images, _ in loader))


PEERS: dict[str, Callable[[Work], Epochs]] = {
    "dataloader": dataloader,
    "dataloader_simd": dataloader,
    "dali": dali,
    "ffcv_pixels": ffcv_pixels,
    "litdata_jpeg": functools.partial(litdata, stored_pixels=False),
    "litdata_pixels": functools.partial(litdata, stored_pixels=True),
    "webdataset_jpeg": functools.partial(webdataset, stored_pixels=False),
    "webdataset_pixels": functools.partial(webdataset, stored_pixels=True),
}
