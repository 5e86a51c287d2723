"""Generated datasets, transforms, samplers and collate functions, in ppa and in a DataLoader."""

import collections
import datetime
import random

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import ppa
from conftest import assert_identical, pixels
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex

Pair = collections.namedtuple("Pair", "first second")

VALUES = [
    lambda n: n,
    lambda n: n / 7,
    lambda n: n % 2 == 0,
    lambda n: 2**60 + n,
    lambda n: f"é {n}",
    lambda n: bytes([n, 0]),
    lambda n: np.float32(n),
    lambda n: np.int16(-n),
    lambda n: np.arange(6, dtype=np.uint8).reshape(2, 3).T + n,
    lambda n: np.array(float("nan") if n % 3 else n),
    lambda n: torch.tensor(n),
    lambda n: torch.full((2, 2), n / 3, dtype=torch.bfloat16),
    lambda n: torch.arange(4.0).half()[::2] * n,
    lambda n: torch.Size([n, 2]),
    lambda n: tv_tensors.Mask(torch.full((2, 2), n)),
]
ONLY_FOR_OWN_COLLATE = [
    lambda n: None,
    lambda n: torch.ones(n % 4, 4),
    lambda n: list(range(n % 3)),
    lambda n: {f"key {n % 2}": (n,)},
    lambda n: datetime.date(2000, 1, 1 + n),
    lambda n: Image.fromarray(pixels(n, 3, 4)),
    lambda n: tv_tensors.BoundingBoxes([[0, 0, n, 1]], format="XYWH", canvas_size=(4, 40)),
]
CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [b, a],
    lambda a, b: {"x": a, "label": b},
    lambda a, b: collections.OrderedDict(z=b, a=a),
    lambda a, b: collections.UserDict({0: a, "0": b}),
    Pair,
]


def picture(transform, n):
    return transform(Image.fromarray(pixels(n, 12, 14)))


def scene(transform, n):
    image = tv_tensors.Image(torch.from_numpy(pixels(n, 12, 14)).permute(2, 0, 1))
    boxes = tv_tensors.BoundingBoxes([[1, 2, 5, 9]], format="XYXY", canvas_size=(12, 14))
    return transform(image, {"boxes": boxes, "mask": tv_tensors.Mask(image[0] // 100)})


def array(transform, n):
    return transform(np.arange(5.0) * n)


# Random transforms are made certain, since ppa seeds each sample in its own way.
FLIPS = [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.RandomHorizontalFlip(0)]
GEOMETRY = [*FLIPS, v2.CenterCrop(9), v2.Pad(1), v2.RandomRotation((30, 30))]
ON_TARGETS = [
    v2.Resize((7, 8), v2.InterpolationMode.NEAREST),  # whose pixels are the same in ppa
    v2.Pad((1, 2), fill={tv_tensors.Mask: 255, "others": 7}),
    v2.ConvertBoundingBoxFormat("XYWH"),
    v2.SanitizeBoundingBoxes(labels_getter=None),
]
WIDE = {tv_tensors.Mask: torch.int64, "others": None}
TRANSFORMS = {
    picture: (
        [*GEOMETRY, v1.Grayscale(3), v1.CenterCrop((8, 16)), lambda image: image.rotate(90)],
        [[v1.PILToTensor()], [v2.ToImage()], [np.array], [v1.ToTensor(), torch.round]],
    ),
    scene: (
        [*GEOMETRY, *ON_TARGETS],
        [[v2.ToDtype(torch.float32)], [v2.Identity()], [v2.ToDtype(WIDE), v2.ToPureTensor()]],
    ),
    array: ([np.sqrt, np.flip, np.cumsum], [[np.copy], [np.copy, torch.from_numpy], [list]]),
}


class Generated(data.Dataset):
    def __init__(self, choose, values):
        self.load = choose.choice(list(TRANSFORMS))
        steps, endings = TRANSFORMS[self.load]
        compose = v2.Compose if self.load is scene else v1.Compose
        self.transform = compose(
            choose.sample(steps, choose.randint(0, 3)) + choose.choice(endings)
        )
        depth = choose.randint(0, 3)
        self.layers = [(choose.choice(CONTAINERS), choose.choice(values)) for _ in range(depth)]
        self.count = choose.randint(5, 25)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        item = self.load(self.transform, index)
        for container, value in self.layers:
            item = container(item, value(index))
        return item


def sampling(choose, count):
    generator, size = torch.Generator().manual_seed(choose.randrange(99)), choose.randint(1, 7)
    some = choose.choices(range(count), k=choose.randint(4, 30))
    sampler = choose.choice(
        [
            data.SequentialSampler(range(count)),
            data.RandomSampler(range(count), generator=generator),
            data.RandomSampler(range(count), True, 9, generator=generator),
            data.SubsetRandomSampler(some, generator),
            data.WeightedRandomSampler(range(count), 13, generator=generator),
            data.DistributedSampler(range(count), 3, choose.randrange(3)),
            some,
        ]
    )
    drop_last = choose.random() < 0.3
    return choose.choice(
        [
            {"sampler": sampler, "batch_size": size, "drop_last": drop_last},
            {"batch_sampler": data.BatchSampler(sampler, size, drop_last)},
            {"batch_sampler": [some[:3], some[3:4], some[1:]]},
            {"batch_size": size},
        ]
    )


def generated_loader(seed):
    choose = random.Random(seed)
    collate = choose.choice([None, None, list, lambda items: {"items": items[::-1]}])
    dataset = Generated(choose, VALUES + ONLY_FOR_OWN_COLLATE * (2 if collate else 0))
    if choose.random() < 0.3:
        dataset = data.Subset(dataset + dataset, choose.sample(range(2 * len(dataset)), 7))
    return data.DataLoader(dataset, collate_fn=collate, **sampling(choose, len(dataset)))


def has_lists(dataset):
    """A transform is not split off if it makes a list, or a collate function gets it in one."""
    while not isinstance(dataset, Generated):
        dataset = dataset.dataset if isinstance(dataset, data.Subset) else dataset.datasets[0]
    in_a_list = any(isinstance(container(0, 0), list) for container, _ in dataset.layers)
    return in_a_list or dataset.transform.transforms[-1] is list


def epochs(loader):
    return [list(loader) for _ in range(2)]


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 100))]
)
def test_ppa_gives_the_dataloaders_batches_with_and_without_a_store(seed):
    try:
        expected = epochs(generated_loader(seed))
    except IndexError:
        if torchvision.__version__.startswith("0.23."):
            pytest.skip("this torchvision's SanitizeBoundingBoxes fails on a semantic mask")
        raise
    pipeline = ppa.from_torch(generated_loader(seed), quiet=True)
    assert "differed" not in pipeline.origin.summary
    assert "No transform is swapped" not in pipeline.origin.summary
    assert pipeline.stages or has_lists(pipeline.origin.dataset)
    assert_identical(epochs(ppa.Loader(pipeline)), expected)

    pipeline = ppa.from_torch(generated_loader(seed), quiet=True)
    # Once for both `check` and `build`, which would each rerun every stage 400 times.
    inspected = inspect_stages(pipeline, SampleIndex.from_source(pipeline), reruns=True)
    source, *stages = ppa.check(inspected, samples=1).stages
    splits = ["packed"] * source.eligible + [it.stage for it in stages if it.eligible]
    if not splits:  # it runs whole, and draws or keeps a class in a list
        assert has_lists(pipeline.origin.dataset)
        return
    store = ppa.build(inspected, "store", split=random.Random(seed).choice(splits), quiet=True)
    assert_identical(epochs(ppa.Loader(pipeline, store)), expected)
