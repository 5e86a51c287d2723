import collections
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as T
from torchvision.transforms import v2

import ppa
from conftest import ROOT, STAGES, assert_identical, encoded, pipeline_on, write_photos
from ppa.store.manifest import Manifest

Pair = collections.namedtuple("Pair", "image label")


def steps(*online, size=24):
    return T.Compose([T.Resize(size), *online, T.RandomCrop(16), T.ToTensor()])


def invert(image):
    return image.point(lambda value: 255 - value)


def as_lists(items):
    return [list(column) for column in zip(*items, strict=True)]


class Listed(data.Dataset):
    def __init__(self, augment, root="photos"):
        with open("rows.csv", newline="") as file:
            self.rows = list(csv.reader(file))
        self.augment, self.root = augment, root

    def __len__(self):
        return len(self.rows)

    def open(self, index):
        return Image.open(os.path.join(self.root, self.rows[index][0])).convert("RGB")

    def __getitem__(self, index):
        return self.augment(self.open(index)), int(self.rows[index][1])


class Named(Listed):
    def __getitem__(self, index):
        return {"pair": Pair(self.augment(self.open(index)), np.int16(index)), "name": str(index)}


class DoesMore(Listed):
    def __getitem__(self, index):
        image = self.augment(self.open(index))
        return {"x": image * 2 - 1, "y": int(self.rows[index][1])}


class GivesBlanks(Listed):
    def open(self, index):
        try:
            return super().open(index)
        except OSError:
            return Image.new("RGB", (32, 32))


class Twice(Listed):
    def __getitem__(self, index):
        image = self.open(index)
        return self.augment(image), self.augment(image)


class Masked(Listed):
    def __getitem__(self, index):
        image = self.open(index)
        return self.augment(image, tv_tensors.Mask(np.asarray(image)[:, :, 0] // 64))


class Keywords(Listed):
    def __getitem__(self, index):
        image = np.array(self.open(index))
        made = self.augment(image=image, mask=image[:, :, 0] // 64)
        return made["image"], made["mask"]


class Inline(Listed):
    def __getitem__(self, index):
        return np.asarray(self.open(index))[:8, :8].copy(), [index, 0.5]


class TwoViews:
    def __init__(self, first, count=2):
        self.views = [first] * count

    def __call__(self, image):
        return [view(image) for view in self.views]


def joint(*online):
    last = [v2.RandomCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([v2.Resize(24), *online, *last])


def keyworded():
    return A.Compose([A.Resize(24, 24), A.RandomCrop(16, 16), A.HorizontalFlip()])


def folder(transform, **options):
    return datasets.ImageFolder("photos", transform, **options)


@pytest.fixture(autouse=True)
def _source():
    paths = sorted(write_photos(Path("photos"), 6).glob("*/*"))
    rows = (f"{path.relative_to('photos')},{number % 2}\n" for number, path in enumerate(paths))
    Path("rows.csv").write_text("".join(rows))


def epochs(*given, **options):
    with ppa.Loader(*given, workers=0, **options) as loader:
        return [list(loader), list(loader)]


def travel(given, split, *others, **options):
    """Build a store, take the source away, and return what each dataset gave while it was there."""
    pipelines = [ppa.from_torch(it, quiet=True, **options) for it in (given, *others)]
    ppa.build(pipelines[0], "built", split=split, workers=1, quiet=True)
    expected = [epochs(pipeline, "built") for pipeline in pipelines]
    shutil.rmtree("photos")
    os.rename("built", "store")
    return expected if others else expected[0]


def edit_manifest(change):
    manifest = json.loads(Path("store/manifest.json").read_text())
    change(manifest)
    Manifest.model_validate(manifest).write(Path("store"))


@pytest.mark.parametrize(
    ("split", "options"),
    [("packed", {}), ("resize", {"rewrites": "jpeg90"}), ("packed=0.5,normalize=0.5", {})],
)
def test_a_specs_store_loads_by_itself(split, options):
    pipeline = pipeline_on("photos")
    ppa.build(pipeline, "store", split=split, **options)
    expected, item = epochs(pipeline, "store"), ppa.Dataset(pipeline, "store")[3]
    shutil.rmtree("photos")
    assert_identical(epochs(store="store"), expected)
    assert_identical(ppa.Dataset(store="store")[3], item)
    assert ppa.Loader(store="store").classes == ["cat", "dog", "émeu"]


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_earlier_store_of_a_spec_loads_by_itself(release):
    old = shutil.copytree(ROOT / "tests" / "fixtures" / release, Path("old"))
    batch = next(iter(ppa.Loader(store=old / "store", seed=3, with_index=True)))
    expected = json.loads((old / "expected.json").read_text())["batch"]
    assert {name: value.tolist() for name, value in batch.items()} == expected


def test_building_again_records_the_online_stages_as_they_are_now():
    ppa.build(pipeline_on("photos"), "store", split="resize")
    shorter = pipeline_on("photos", [*STAGES[:2], {"center_crop": {"size": 8}}])
    assert ppa.build(shorter, "store", split="resize").outcome.built == 0
    assert_identical(epochs(store="store"), epochs(shorter, "store"))


def test_an_image_folders_store_keeps_its_decoder_and_its_dataloaders_settings():
    deep = np.arange(40 * 40, dtype=np.uint16).reshape(40, 40)
    Path("photos/cat/deep.png").write_bytes(encoded(deep, "PNG"))
    expected = travel(data.DataLoader(folder(steps()), 3, shuffle=True, drop_last=True), "packed")
    assert [len(it) for it in expected] == [2, 2]
    assert_identical(epochs(store="store"), expected)
    assert_identical(epochs(store="store", transform=steps()), expected)
    image, label = ppa.Dataset(store="store")[6]
    assert (image.shape, image.dtype, label) == ((3, 16, 16), torch.float32, 2)


@pytest.mark.parametrize(
    ("kind", "transform", "split", "enough"),
    [
        (Listed, steps, "packed", "store"),
        (Named, steps, "resize", "store"),
        (GivesBlanks, steps, "resize", "store"),
        (Twice, steps, "decode_image", "store"),
        (Inline, lambda: None, "packed", "store"),
        (Listed, lambda: T.Compose([invert, steps()]), "resize", "store"),
        (Listed, lambda: steps(invert), "resize", "transform"),
        (Masked, joint, "resize", "transform"),
        pytest.param(Keywords, keyworded, "packed", "transform", marks=pytest.mark.slow),
        (DoesMore, steps, "resize", "dataset"),
    ],
)
def test_a_hand_written_dataset_gives_the_same_batches(kind, transform, split, enough):
    expected = travel(data.DataLoader(kind(transform()), 4), split)
    assert_identical(epochs(data.DataLoader(kind(transform()), 4), "store"), expected)
    if enough == "dataset":
        with pytest.raises(ppa.StoreError, match="does more to what its transform gives"):
            epochs(store="store", transform=transform())
    elif transform():
        assert_identical(epochs(store="store", transform=transform()), expected)
    if enough == "store":
        assert_identical(epochs(store="store"), expected)
    else:
        with pytest.raises(ppa.InputError, match="a store holds no code"):
            epochs(store="store")


@pytest.mark.parametrize("make", [folder, pytest.param(Listed, marks=pytest.mark.slow)])
def test_online_transforms_may_change_and_stored_ones_may_not(make):
    changed = [
        steps(T.ColorJitter(0.4), invert),
        T.Compose([T.Resize(24), T.CenterCrop(8), np.array]),
    ]
    _, *expected = travel(make(steps()), "resize", *map(make, changed))
    for transform, batches in zip(changed, expected, strict=True):
        assert_identical(epochs(store="store", transform=transform), batches)
    for stale in (steps(size=25), T.Compose([invert, steps()])):
        with pytest.raises(ppa.StoreError, match="is stale"):
            epochs(store="store", transform=stale)
    if make is Listed:
        assert_identical(epochs(Listed(changed[0]), "store"), expected[0])
        with pytest.raises(ppa.StoreError, match="is stale"):
            epochs(Listed(steps(size=25)), "store")


def test_a_transform_that_changes_between_epochs_takes_effect():
    travel(Listed(steps()), "resize")
    dataset = Listed(steps())
    loader = ppa.Loader(dataset, "store", workers=0)
    assert next(iter(loader))[0].shape == (6, 3, 16, 16)
    dataset.augment.transforms[1] = T.RandomCrop(20)
    assert next(iter(loader))[0].shape == (6, 3, 20, 20)


def test_the_transforms_of_views_may_change_but_not_their_number():
    changed = TwoViews(steps(T.RandomHorizontalFlip()))
    built, expected = travel(folder(TwoViews(steps())), "decode_image", folder(changed))
    assert_identical(epochs(store="store"), built)
    assert_identical(epochs(store="store", transform=changed), expected)
    with pytest.raises(ppa.StoreError, match="other views"):
        epochs(store="store", transform=TwoViews(steps(), 3))


@pytest.mark.slow
def test_a_changed_transform_of_a_mask_still_moves_it_with_its_image():
    def whole(*more):
        return v2.Compose([v2.Resize((24, 24)), *more, v2.ToImage()])

    ((images, masks),), _ = travel(data.DataLoader(Masked(whole()), 6), "resize")
    ((flipped, moved),), _ = epochs(store="store", transform=whole(v2.RandomHorizontalFlip(1)))
    assert torch.equal(flipped, images.flip(-1))
    assert torch.equal(moved, masks.flip(-1))


def test_a_dataset_may_move_but_not_list_other_samples():
    expected = travel(Listed(steps()), "resize")
    assert_identical(epochs(Listed(steps(), root="elsewhere"), "store"), expected)
    rows = Path("rows.csv").read_text()
    for edited, message in [(rows.replace(",1", ",0"), "other files, labels"), (rows * 2, "had 6")]:
        Path("rows.csv").write_text(edited)
        with pytest.raises(ppa.StoreError, match=message):
            epochs(Listed(steps()), "store")
    Path("rows.csv").write_text(rows)
    with pytest.raises(ppa.StoreError, match="code has changed"):
        epochs(Named(steps()), "store")


def test_joined_folders_must_still_be_plain_and_alike():
    def joined(second):
        return data.ConcatDataset([folder(steps()), second])

    unlike, other_loader = joined(folder(steps(invert))), joined(folder(steps(), loader=Image.open))
    expected = travel(same := joined(folder(steps())), "resize")
    assert_identical(epochs(same, "store"), expected)
    for dataset, message in [
        (unlike, "different transforms"),
        (other_loader, "plain ImageFolders"),
    ]:
        with pytest.raises(ppa.StoreError, match=message):
            epochs(dataset, "store")


def test_what_a_store_cannot_keep_is_asked_for():
    def plus_one(label):
        return label + 1

    sampler = data.WeightedRandomSampler([1] * 6, 6)
    dataset = folder(steps(), target_transform=plus_one)
    travel(data.DataLoader(dataset, 6, sampler=sampler, collate_fn=as_lists), "resize")
    given = {}
    for name, value in [
        ("transform", steps()),
        ("target_transform", plus_one),
        ("collate_fn", as_lists),
        ("shuffle", False),
    ]:
        with pytest.raises(ppa.InputError, match=name):
            epochs(store="store", **given)
        given[name] = value
    ((images, labels),), _ = epochs(store="store", **given)
    assert (type(images), labels) == (list, [1, 1, 2, 2, 3, 3])


def test_mixing_is_kept_unless_another_collate_function_is_given():
    mix = v2.MixUp(num_classes=3)

    def collate(items):
        return mix(*data.default_collate(items))

    expected = travel(data.DataLoader(folder(steps()), 6, collate_fn=collate), "resize")
    for more in ({}, {"transform": steps()}):
        assert_identical(epochs(store="store", **more), expected)
        assert_identical(epochs(store="store", collate_fn=collate, **more), expected)
        ((_, labels),), _ = epochs(store="store", collate_fn=as_lists, **more)
        assert labels == [0, 0, 1, 1, 2, 2]


def test_an_offline_op_of_the_users_is_not_guessed_at():
    class Unmarked(ppa.Map):
        key = "unmarked_for_travel"

        def apply(self, value, draws):
            return value

    ppa.build(pipeline_on("photos", [STAGES[0], Unmarked(), *STAGES[1:]]), "store", split="resize")
    with pytest.raises(ppa.InputError, match="needs the code of unmarked_for_travel"):
        ppa.Loader(store="store")


def test_a_store_that_needs_its_source_says_so():
    ppa.build(pipeline_on("photos"), "store", split="none=0.5,packed=0.5")
    with pytest.raises(ppa.StoreError, match="needs its source"):
        ppa.Loader(store="store")


def record(name, /, **fields):
    return {"record": [name, fields]}


@pytest.fixture
def planted(monkeypatch):
    """A module and a loaded function, which leave a file if they are imported or called."""
    Path("planted_code.py").write_text("open('ran', 'w')\ndef run(value): return value\n")
    monkeypatch.syspath_prepend(os.getcwd())
    yield
    assert not Path("ran").exists()


def leave_a_file(*_):
    Path("ran").touch()


def test_no_stage_or_source_that_a_manifest_names_is_run(planted):
    ppa.build(pipeline_on("photos"), "store", split="resize")
    expected, stages = epochs(store="store"), Manifest.read(Path("store")).pipeline["stages"]
    named = {"python": {"call": "planted_code:run", "name": "own"}}
    for last, message in [
        (named, "needs the code of own"),
        ({"python": {"call": f"{os.getcwd()}/planted_code.py:run"}}, "needs the code of"),
        ({"maybe": {"stages": [named]}}, "can't stand inside"),
        ({"planted_code": {}}, "needs the code of planted_code"),
        ({"random_flip": {"name": "again", "call": "planted_code:run"}}, '"call" is not known'),
    ]:
        edit_manifest(lambda it: it["pipeline"].update(stages=[*stages, last]))  # noqa: B023
        with pytest.raises(ppa.InputError, match=message):
            epochs(store="store")
    source = {"type": "python", "call": "planted_code:run"}
    edit_manifest(lambda it: it["pipeline"].update(stages=[named, *stages], source=source))
    edit_manifest(lambda it: it["parts"][0].update(recipe=[{"python": {}}, {}, {}, {}]))
    assert_identical(epochs(store="store"), expected)


def test_no_class_or_function_that_a_record_names_is_run(planted):
    travel(Listed(steps()), "packed")
    original = Path("store/manifest.json").read_text()
    for named, message in [
        ({"class": ["planted_code", "run"]}, "imports nothing"),
        ({"class": [__name__, "leave_a_file"]}, "no part of an item"),
        ({"class": ["subprocess", "Popen"]}, "no part of an item"),
        (record("DecodingStep", name="planted_code.run"), "no step of decoding"),
        (record("Restoring", transform=None, kind=None), "not known"),
        (record("ItemField", name="image", kind=None, call="planted_code:run"), "call"),
        ({"stage": {"python": {"call": "planted_code:run"}}}, "no op of ppa's"),
        ({"import": "planted_code"}, "import"),
    ]:
        Path("store/manifest.json").write_text(original)
        mapping = record("TypedMapping", make=named, contents={"dict": []})
        edit_manifest(lambda it: it["origin"].update(structure=mapping, layout=mapping))  # noqa: B023
        for given in ({}, {"transform": steps()}):
            with pytest.raises(ppa.StoreError, match=message):
                epochs(store="store", **given)


def test_a_torch_store_without_a_record_is_refused_until_it_is_built_again():
    pipeline = ppa.from_torch(folder(steps()))
    ppa.build(pipeline, "store", split="resize")
    edit_manifest(lambda it: it.pop("origin"))
    with pytest.raises(ppa.StoreError, match="build it again where the source is"):
        epochs(store="store")
    assert ppa.build(pipeline, "store", split="resize").outcome.built == 0
    assert_identical(epochs(store="store"), epochs(pipeline, "store"))


_SCRIPT = """
import csv, sys, torch, ppa
from PIL import Image
from torchvision import transforms as T

class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = list(csv.reader(open("rows.csv")))
        self.steps = T.Compose([T.Resize(24), T.RandomCrop(16), T.ToTensor()])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        name, label = self.rows[index]
        image = self.steps(Image.open(f"photos/{name}").convert("RGB"))
        return {"x": image - 0.5, "y": int(label)}

loader = torch.utils.data.DataLoader(Photos(), batch_size=4, shuffle=True)
if sys.argv[1] == "here":
    ppa.build(ppa.from_torch(loader), "store", split="resize")
torch.save(list(ppa.Loader(loader, "store", workers=2)), sys.argv[1])
"""


@pytest.mark.slow
def test_a_script_with_added_lines_runs_in_another_folder_without_the_files():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    Path("train.py").write_text(_SCRIPT)
    subprocess.run([sys.executable, "train.py", "here"], check=True, env=environment)
    shutil.rmtree("photos")
    os.mkdir("far")
    for name in ("store", "rows.csv"):
        shutil.move(name, "far")
    Path("far/train.py").write_text(f"import os\nimport time\n{_SCRIPT}")
    command = [sys.executable, "-W", "error::UserWarning", "train.py", "there"]
    subprocess.run(command, check=True, env=environment, cwd="far")
    assert_identical(torch.load("far/there"), torch.load("here"))
