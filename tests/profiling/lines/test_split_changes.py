"""The change that is suggested for an inline dataset is applied to its file, and tried."""

import html
import importlib.util
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import ppa
from conftest import assert_identical
from ppa.cli.main import run_command
from ppa.profiling.lines.findings import is_worth_timing, judge_lines
from ppa.results.records import StageRecord

START = """\
import random
from pathlib import Path
import numpy as np, torch
from PIL import Image

class Photos(torch.utils.data.Dataset):
    size = 24

    def __init__(self, folder={folder!r}):
        self.paths = sorted(Path(folder).rglob("*.jpg"))
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.paths)

    def read(self, i):
        return np.asarray(Image.open(self.paths[i]).resize((32, 32)))

    def __getitem__(self, i):
"""
BODIES = {
    "crop and flip": '''
        """A photo, and its label."""
        image = Image.open(self.paths[i]).convert("RGB")
        width, height = image.size

        # The crop, at «random».
        x, y = random.randint(0, width - 24), random.randint(0, height - 24)
        image = image.crop((x, y, x + self.size, y + self.size))
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        label = i % 3
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, label
    ''',
    "a mask, in a dict": """
        image = self.read(i)
        mask = (image[..., 0] > 128).astype(np.uint8)
        if np.random.rand() < 0.5:
            image, mask = image[:, ::-1], mask[:, ::-1]
        return {
            "é": i,
            "mask": torch.tensor(mask.copy()).long(),
            "image": np.stack(
                [image[..., i] for i in range(3)]
            ),
        }
    """,
    "a draw before the load": """
        flips = torch.rand(()) < 0.5
        path = self.paths[i]
        image = np.array(Image.open(path).resize((32, 32)))
        if flips:
            image = image[::-1].copy()
        return image, path.name
    """,
    "in place, by its own generator": """
        image = self.read(i).copy()
        top = self.rng.integers(20)
        image[top : top + 8] = 0
        return image, i
    """,
    "only in the return": """
        image = self.read(i)
        return image + np.random.normal(size=image.shape), i
    """,
    "two returns": """
        image, label = self.read(i), i % 2
        if random.random() < 0.5:
            return image[::-1].copy(), label
        return image.copy(), label
    """,
    "in a helper": """
        return self.load(i), i

    def load(self, i):
        image = self.read(i)
        shift = random.randrange(8)
        return np.roll(image, shift, 0)
    """,
}
BY_HAND = {
    "all in one block": """
        with Image.open(self.paths[i]) as image:
            return np.array(image.resize((32, 32)).rotate(random.uniform(-9, 9))), i
    """,
    "through another name": """
        image = self.read(i).copy()
        corner = image[:8]
        corner += random.randrange(1, 9)
        total = int(image.sum())
        return corner, total
    """,
    "of another item": """
        image = self.read(i)
        return self.read(random.randrange(len(self))), len(image)
    """,
}


def write(body, photos):
    Path("train.py").write_text(START.format(folder=str(photos)) + body.strip("\n").rstrip() + "\n")


def dataset_from_file(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("inline_train", Path("train.py").absolute())
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.Photos()


def items_of(dataset):
    random.seed(5), np.random.seed(5), torch.manual_seed(5)  # noqa: NPY002
    return [dataset[i] for i in range(len(dataset))]


def change_for(dataset):
    found = judge_lines(ppa.from_torch(dataset, quiet=True), True, seconds=60, seed=0)
    return next(it for it in found if it.rule == "split_change")


@pytest.mark.parametrize("name", BODIES)
def test_the_changed_file_gives_the_same_items_and_splits(name, photos, monkeypatch):
    write(BODIES[name], photos)
    expected = items_of(dataset_from_file(monkeypatch))
    change = change_for(dataset := dataset_from_file(monkeypatch))
    assert not hasattr(dataset, "augment")
    subprocess.run(["git", "apply", "-p0"], input=f"{change.remedy}\n".encode(), check=True)

    assert_identical(items_of(dataset_from_file(monkeypatch)), expected)
    pipeline = ppa.from_torch(dataset_from_file(monkeypatch), quiet=True)
    stages = ppa.check(pipeline, samples=2).stages
    assert (stages[0].random, stages[0].eligible) == (False, True)
    assert [it.random for it in stages if it.stage == "augment"] == [True]


@pytest.mark.parametrize("name", BY_HAND)
def test_no_change_is_shown_that_would_alter_the_items_or_not_help(name, photos, monkeypatch):
    write(BY_HAND[name], photos)
    change = change_for(dataset_from_file(monkeypatch))
    assert change.remedy is None
    assert "load the image first" in change.message


def test_lines_are_timed_only_where_the_datasets_own_code_is_slow(photos, pipeline, monkeypatch):
    def stages(*times):
        return [StageRecord(0, "", "", False, it, 0, "") for it in times]

    body = (
        "return self.transform(self.read(i)), i\n\n    def transform(self, x):\n        return -x"
    )
    write(textwrap.indent(body, " " * 8, lambda line: line.startswith("return")), photos)
    split = ppa.from_torch(dataset_from_file(monkeypatch), quiet=True)
    assert is_worth_timing(split, stages(60, 40))
    assert not is_worth_timing(split, stages(40, 60))
    assert not is_worth_timing(pipeline, stages(99, 1))


@pytest.mark.slow
def test_a_profile_shows_the_lines_keeps_them_and_escapes_them(photos, monkeypatch, capfd):
    write(BODIES["crop and flip"].replace("height - 24)\n", "height - 24)  # <b>--out\n"), photos)
    pipeline = ppa.from_torch(dataset_from_file(monkeypatch), quiet=True)
    run = ppa.profile(pipeline, budget="1s", workers=1, batch_size=4, cache="warm")
    report = run.line_report
    assert report in capfd.readouterr().err
    assert "train.py:25  x, y = random.randint(0, width - 24)" in report
    assert "# <b>--out  ← the first random draw" in report
    assert "+    def augment(self, image):" in report
    assert run.slowest_line.startswith("train.py:")
    assert len(report.splitlines()) < 30

    assert run_command(["report"]) == 0
    page = Path("report.html").read_text()
    assert report in html.unescape(page)
    assert "<b>--out" not in page
