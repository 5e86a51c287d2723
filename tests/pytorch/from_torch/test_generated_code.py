"""Datasets whose `__getitem__` is generated from a seed give their items, however they split."""

import random
import runpy
import textwrap
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import ppa
from conftest import assert_identical, only_batch, write_photos

HEAD = """
import contextlib, random
import numpy as np, torch
from PIL import Image, ImageOps
from torchvision import transforms as T

def mirrored(image):
    random.random()
    return ImageOps.mirror(image)

SHARED = T.Compose([T.CenterCrop(8), mirrored, T.ToTensor()])

class Generated:
    def __init__(self, paths):
        self.paths, self.own, self.by_name = paths, T.Compose(SHARED.transforms), {"a": [SHARED]}

    def __len__(self):
        return len(self.paths)

    def apply(self, image):
        return self.own(image)

    def __getitem__(self, i):
        n, extra = i % 3, 0
"""
OPENINGS = [
    "image = Image.open(self.paths[i]).convert('RGB')",
    "with Image.open(self.paths[i]) as file:\n    image = file.convert('L')",
    "image = Image.open(self.paths[i])",
    "image = Image.fromarray(np.array(Image.open(self.paths[i]))[::-1])",
]
BEFORE = [
    "extra = image.height",
    "image = image.resize((20, 20))",
    "if n == 1:\n    image = ImageOps.flip(image)",
    "n = [n, n + 1][i % 2]",
    "pass",
]
CALLEES = ["self.own", "SHARED", "self.by_name['a'][0]", "self.apply"]
CALLS = [
    "x = {0}(image)",
    "x = {0}(image) * (n + 1)",
    "x = {0}(image) if self.paths else image",
    "x = {0}(image) - {1}(image) / 2",
    "x = torch.stack([{0}(image) for _ in range(2)])",
    "x = [{0}(image), {1}(image)][n % 2]",
    "x = 0\nfor k in range(n + 1):\n    x = x + {0}(image)",
    "x = {0}(image) if n else torch.zeros(len(image.getbands()), 8, 8)",
]
AROUND = [
    "{}",
    "if self.paths:\n    {}\nelse:\n    x = image",
    "with contextlib.nullcontext():\n    {}",
    "try:\n    {}\n    extra += 1 // n\nexcept ZeroDivisionError:\n    extra = -1",
    "try:\n    {}\nexcept KeyError:\n    x = None\nelse:\n    extra += 2\nfinally:\n    n += 1",
]
AFTER = [
    "x = x.double()",
    "x[0] = n",
    "if n == 2:\n    return (x + 1, n), extra",
    "extra += image.width",
    "for k in range(n):\n    x = x * 2",
    "n += i",
    "n += len(self.paths[i].name) + int(self.paths[i].stem)",
    "pass",
]


def generated(rng):
    call = rng.choice(CALLS).format(*rng.choices(CALLEES, k=2))
    around = rng.choice(AROUND)
    call = around.format(call if around == "{}" else call.replace("\n", "\n    "))
    after = sorted(rng.sample(AFTER, rng.randrange(3)), key=AFTER.index)
    lines = [rng.choice(OPENINGS), rng.choice(BEFORE), call, *after, "return (x, n), extra"]
    return HEAD + textwrap.indent("\n".join(lines), " " * 8)


@pytest.mark.filterwarnings("ignore:.*runs whole from here on")
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]
)
def test_a_generated_dataset_gives_its_items(seed):
    Path("generated.py").write_text(generated(random.Random(seed)))
    paths = sorted(write_photos(Path("photos"), 7).glob("*/*"))
    dataset = runpy.run_path(str(Path("generated.py").absolute()))["Generated"](paths)
    theirs = next(iter(DataLoader(dataset, 99)))
    pipeline = ppa.from_torch(dataset, swap=False)
    assert_identical(only_batch(pipeline), theirs)
    if pipeline.stages:
        store = ppa.build(pipeline, "store", split="packed", workers=1)
        assert_identical(only_batch(pipeline, store), theirs)
