"""The loaders that `loaders.py` times: ppa, and its peers set up as their own manuals advise.

Each peer writes its data to its `folder` if that is empty, and returns what gives its epochs.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import PIPELINES, jpegs_in
from epochs import (
    MEAN,
    STD,
    Epochs,
    dali_epochs,
    dataloader_epochs,
    endless_epochs,
    normalizing,
    ppa_epochs,
    shuffled_dataloader,
)
from PIL import Image
from stored_pixels import StoredPixels, channels_first, decode, write_pixels
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

import ppa

BATCH_SIZE = 64


@dataclass(frozen=True)
class Work:
    pipeline: str
    data: Path
    folder: Path
    workers: int
    passes: int
    """How often an epoch goes over the photographs."""

    @property
    def paths(self) -> list[Path]:
        return jpegs_in(self.data)

    @property
    def resizes(self) -> bool:
        """Whether a fixed resize comes before the crop."""
        return self.pipeline == "images"

    @property
    def unwritten(self) -> bool:
        return not any(self.folder.iterdir())


def stock_transform(resizes: bool) -> transforms.Compose:
    """Cropping comes before converting, as people write it, and as is faster for torchvision."""
    crop = [transforms.Resize(256), transforms.RandomCrop(224)]
    finish = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    first = crop if resizes else [transforms.RandomResizedCrop(224)]
    return transforms.Compose([*first, transforms.RandomHorizontalFlip(), *finish])


def _tensor_transform(work: Work, stored_pixels: bool) -> v2.Compose:
    """torchvision's fastest path: uint8 throughout, and planes once the image is small."""
    crop = [*[v2.Resize(256)] * (not stored_pixels), v2.RandomCrop(224)]
    first = crop if work.resizes else [v2.RandomResizedCrop(224)]
    return v2.Compose([*first, torch.Tensor.contiguous, v2.RandomHorizontalFlip()])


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
    loader = shuffled_dataloader(photos, BATCH_SIZE, work.workers, work.passes)
    return dataloader_epochs(loader, "image")


def dataloader_pixels(work: Work) -> Epochs:
    """The stock transforms that come after ppa's best split, on what that split stores."""
    if work.unwritten:
        write_pixels(work.paths, work.folder, work.resizes)
    online = stock_transform(work.resizes).transforms[1 if work.resizes else 0 :]
    transform = transforms.Compose([Image.fromarray, *online])
    pixels = StoredPixels(work.folder, transform, mapped=work.passes > 1)
    return dataloader_epochs(shuffled_dataloader(pixels, BATCH_SIZE, work.workers, work.passes), 0)


def dali(work: Work) -> Epochs:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=work.workers, device_id=None, seed=0)
    def define() -> Any:
        files = [str(path) for path in work.paths] * work.passes
        data, labels = fn.readers.file(files=files, shuffle_after_epoch=True)
        linear, mirror = {"interp_type": types.INTERP_LINEAR, "antialias": True}, {}
        if work.resizes:  # the fused op resamples only the crop's region
            images = fn.resize_crop_mirror(
                fn.decoders.image(data),
                resize_shorter=256,
                crop=(224, 224),
                crop_pos_x=fn.random.uniform(range=(0, 1)),
                crop_pos_y=fn.random.uniform(range=(0, 1)),
                mirror=fn.random.coin_flip(),
                **linear,
            )
        else:  # this decodes only the crop's region, after which the fused op gains nothing
            images = fn.decoders.image_random_crop(
                data, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3], num_attempts=10
            )
            images = fn.resize(images, resize_x=224, resize_y=224, **linear)
            mirror = {"mirror": fn.random.coin_flip()}
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return labels, fn.crop_mirror_normalize(
            images, mean=mean, std=std, dtype=types.FLOAT, output_layout="CHW", **mirror
        )

    steps = -(-len(work.paths) * work.passes // BATCH_SIZE)
    return dali_epochs(define(), steps, lambda outputs: outputs[1])


def ffcv_pixels(work: Work) -> Epochs:
    from ffcv import fields
    from ffcv import transforms as ops
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    path = str(work.folder / "pixels.beton")
    if work.unwritten:
        layout = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
        writer = DatasetWriter(path, layout, page_size=1 << 25, num_workers=1)
        writer.from_indexed_dataset([(decode(it, work.resizes), 0) for it in work.paths])
    # It has no plain random crop. The nearest is a square of about that area, which it resamples.
    window = {"scale": (0.55, 0.55), "ratio": (1, 1)} if work.resizes else {}
    image = [
        decoders.RandomResizedCropRGBImageDecoder((224, 224), **window),
        ops.RandomHorizontalFlip(),
        ops.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32),
        ops.ToTensor(),
        ops.ToTorchImage(),
    ]
    # Its start of an epoch is too costly for a single pass. So those are cut from one long epoch
    # that repeats a shuffled order, in which any run of that length has each photograph once.
    count, single_pass = len(work.paths), work.passes == 1
    shuffled = np.random.default_rng(0).permutation(count)
    loader = Loader(
        path,
        BATCH_SIZE,
        work.workers,
        os_cache=True,
        order=OrderOption.SEQUENTIAL if single_pass else OrderOption.RANDOM,
        indices=np.tile(shuffled, 100 if single_pass else work.passes),
        drop_last=False,
        pipelines={"image": image, "label": [decoders.IntDecoder(), ops.ToTensor()]},
    )
    prefetched = loader.batches_ahead + 1
    if single_pass:
        batches = (images for _ in itertools.count() for images, _ in loader)
        return endless_epochs(batches, -(-count // BATCH_SIZE), prefetched)
    return Epochs(lambda: (images for images, _ in loader), prefetched)


def _litdata_item(work: Work, stored_pixels: bool, path: Path) -> dict[str, Any]:
    image = decode(path, work.resizes) if stored_pixels else path.read_bytes()
    return {"image": image, "label": 0}


def _decoded(data: bytes) -> torch.Tensor:
    import simplejpeg

    return channels_first(simplejpeg.decode_jpeg(data))


def litdata(work: Work, stored_pixels: bool) -> Epochs:
    import litdata as ld

    if work.unwritten:
        item, folder = functools.partial(_litdata_item, work, stored_pixels), str(work.folder)
        ld.optimize(
            item,
            work.paths,
            folder,
            chunk_bytes="64MB",
            num_workers=1,
            start_method="fork",
            verbose=False,
        )
    opened = channels_first if stored_pixels else _decoded
    transform = _tensor_transform(work, stored_pixels)

    class Transformed(ld.StreamingDataset):
        def __getitem__(self, index: Any) -> dict[str, Any]:
            sample = super().__getitem__(index)
            return {**sample, "image": transform(opened(sample["image"]))}

    # By default it deserialises arrays a window at a time, but shuffles over a wider window, so it
    # copies each many times over. `batch_decode=0` reads only the sample that is asked for.
    reading = {"batch_decode": 0} if stored_pixels else {}
    loader = ld.StreamingDataLoader(
        Transformed(str(work.folder), shuffle=True, subsample=float(work.passes), **reading),
        batch_size=BATCH_SIZE,
        num_workers=work.workers,
        persistent_workers=True,
    )

    def release() -> None:
        loader._iterator._shutdown_workers()
        loader._iterator = None

    return replace(normalizing(dataloader_epochs(loader, "image")), release=release)


def webdataset(work: Work, stored_pixels: bool) -> Epochs:
    import webdataset as wds

    ending, paths = "npy" if stored_pixels else "jpeg", work.paths
    if work.unwritten:
        each = -(-len(paths) // (4 * work.workers))  # so that the workers get equal shares
        with wds.ShardWriter(str(work.folder / "%03d.tar"), maxcount=each, verbose=0) as writer:
            for number, path in enumerate(paths):
                image = decode(path, work.resizes) if stored_pixels else path.read_bytes()
                writer.write({"__key__": f"{number:06d}", ending: image, "cls": 0})
    shards = sorted(map(str, work.folder.glob("*.tar"))) * work.passes
    opened = channels_first if stored_pixels else _decoded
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
    return normalizing(dataloader_epochs(loader, 0))


PEERS: dict[str, Callable[[Work], Epochs]] = {
    "dataloader": dataloader,
    "dataloader_simd": dataloader,
    "dataloader_pixels": dataloader_pixels,
    "dali": dali,
    "ffcv_pixels": ffcv_pixels,
    "litdata_jpeg": functools.partial(litdata, stored_pixels=False),
    "litdata_pixels": functools.partial(litdata, stored_pixels=True),
    "webdataset_jpeg": functools.partial(webdataset, stored_pixels=False),
    "webdataset_pixels": functools.partial(webdataset, stored_pixels=True),
}


def open_epochs(
    data: str, folder: str, peer: str | None = None, loader: Any = None, **fields: Any
) -> Epochs:
    """Of the `peer`, or else of ppa with the arguments in `loader`. The rest are `Work`'s."""
    work = Work(data=Path(data), folder=Path(folder), **fields)
    work.folder.mkdir(exist_ok=True)
    if peer:
        return PEERS[peer](work)
    pipeline = ppa.load(PIPELINES[work.pipeline], work.data)
    indices = np.tile(np.arange(len(work.paths)), work.passes) if work.passes > 1 else None
    return ppa_epochs(
        ppa.Loader(pipeline, workers=work.workers, indices=indices, **loader), "image"
    )
