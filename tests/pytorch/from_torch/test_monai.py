"""MONAI's datasets of NIfTI volumes split, and give `MetaTensor`s that are as MONAI's own."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import nibabel
import numpy as np
import pytest
import scipy.stats
import torch
from monai import data
from monai import transforms as mt
from monai.utils import enums
from torch.utils.data import Dataset, Subset

import ppa
from conftest import ROOT, assert_identical
from ppa.engine import inspection
from ppa.engine.random_generators import RandomGenerators
from ppa.errors import StoreError
from ppa.store.values import deserialize_value, serialize_value

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
KEYS = ["image", "label"]
MODES = {"mode": ("bilinear", "nearest")}


def write_case(folder, number, offset=0):
    rng, shape = np.random.default_rng(number), (20 + number, 18, 14)
    image, label = np.full(shape, -500, np.int16), np.zeros(shape, np.uint8)
    image[2:-2, 2:-2, 1:-1] = rng.integers(1, 150, np.subtract(shape, (4, 4, 2))) + offset
    label[8:12, 7:11, 5:9] = 1
    affine = np.diag([-1.2, 1.3, 2 + number / 4, 1])
    affine[:3, 3] = number
    paths = {key: Path(folder, f"{key}s", f"{number}.nii.gz") for key in KEYS}
    for path, volume in zip(paths.values(), (image, label), strict=True):
        path.parent.mkdir(exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(volume, affine), path)
    return {key: str(path) for key, path in paths.items()}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    return [write_case(folder, number) for number in range(4)]


@pytest.fixture(autouse=True)
def _few_reruns(monkeypatch):
    monkeypatch.setattr(inspection, "RERUNS", 8)
    monkeypatch.setattr(inspection, "SAMPLES", 4)


def load():
    return mt.LoadImaged(KEYS, ensure_channel_first=True)


def resample():
    return [mt.Orientationd(KEYS, "RAS"), mt.Spacingd(KEYS, (1.5, 1.5, 2), **MODES)]


def names(pipeline):
    return [stage.name for stage in pipeline.stages]


def as_plain(value):
    """With each `MetaTensor` as its parts, and no transform's address."""
    if isinstance(value, data.MetaTensor):
        meta = dict(sorted(value.meta.items()))
        parts = [value.as_tensor(), meta, value.applied_operations, value.is_batch]
        spatial_ndim = getattr(value, "spatial_ndim", None)  # since MONAI 1.6
        return as_plain(["MetaTensor", *parts, value.pending_operations, spatial_ndim])
    if isinstance(value, dict):
        return {(type(key), key): as_plain(it) for key, it in value.items() if key != "id"}
    if type(value) in (list, tuple):  # a PersistentDataset makes lists of an operation's tuples
        return list(map(as_plain, value))
    return repr(value) if isinstance(value, float) else value


def assert_same(ours, theirs):
    assert_identical(as_plain(list(ours)), as_plain(list(theirs)))


def test_validation_batches_are_monais_and_can_be_inverted(cases):
    transform = mt.Compose([load(), *resample(), mt.CropForegroundd(KEYS, "image")])
    loader = data.DataLoader(data.Dataset(cases, transform))
    invert = mt.Invertd("label", transform, "label")

    def inverted(batches):
        return [invert(item)["label"] for batch in batches for item in data.decollate_batch(batch)]

    pipeline = ppa.from_torch(loader, quiet=True)
    assert names(pipeline) == ["load_imaged", "orientationd", "spacingd", "crop_foregroundd"]
    store = ppa.build(pipeline, "store", split="spacingd", quiet=True)
    wanted = inverted(loader)
    for ours in (ppa.Loader(pipeline, workers=1), ppa.Loader(pipeline, store, workers=0)):
        assert_same(batches := list(ours), loader)
        assert_same(inverted(batches), wanted)
    for label, case in zip(wanted, cases, strict=True):
        np.testing.assert_allclose(label.affine, nibabel.load(case["label"]).affine, atol=1e-5)


def training(flip=0.5):
    patches = mt.RandCropByPosNegLabeld(KEYS, "label", (6, 6, 6), num_samples=3)
    turn = mt.RandAffined(KEYS, prob=0.3, rotate_range=0.4, **MODES)
    return mt.Compose([load(), resample()[1], patches, mt.RandFlipd(KEYS, flip, 0), turn])


@pytest.mark.slow
def test_training_patches_have_monais_distribution_with_any_store_and_workers(cases):
    loader = data.DataLoader(data.Dataset(cases, training()), batch_size=2, num_workers=1)
    pipeline = ppa.from_torch(loader, quiet=True)
    assert len(pipeline.stages) == 5
    store = ppa.build(pipeline, "store", split="spacingd", quiet=True)
    ours = ppa.Loader(pipeline, store, workers=0)
    first = list(ours)
    assert first[0]["image"].affine.shape == (6, 4, 4)
    assert_same(ppa.Loader(pipeline, workers=2), first)

    def numbers(batches):
        rows = [
            [*affine[0], label.mean(), image.mean()]
            for _ in range(6)
            for it in batches
            for affine, label, image in zip(
                it["image"].affine, it["label"].numpy(), it["image"].numpy(), strict=True
            )
        ]
        return np.round(np.array(rows, float), 3).T

    torch.manual_seed(0)
    theirs = numbers(data.DataLoader(loader.dataset, batch_size=2))
    for mine, wanted in zip(numbers(ours), theirs, strict=True):
        assert scipy.stats.ks_2samp(mine, wanted, method="asymp").pvalue > 1e-3
    with pytest.raises(ppa.InputError, match="would freeze"):
        ppa.build(pipeline, "frozen", split="rand_flipd", quiet=True)


def test_running_the_transforms_here_does_not_count_as_a_change(cases):
    transform = mt.Compose([load(), mt.RandSpatialCropd(KEYS, 4)])
    pipeline = ppa.from_torch(Subset(data.Dataset(cases, transform), [1, 3]), quiet=True)
    loader = ppa.Loader(pipeline, workers=0, shuffle=False)
    (first,), (second,) = loader, loader
    assert loader.pipeline.origin is pipeline.origin
    assert first["image"].affine[:, 2, 2].tolist() == [2.25, 2.75]
    assert not torch.equal(first["image"], second["image"])


@pytest.mark.slow
def test_a_store_serves_all_three_datasets_until_a_volume_changes(tmp_path):
    cases = [write_case(tmp_path, number) for number in range(3)]

    def converted(kind, flip, **options):
        transform = mt.Compose([load(), resample()[1], mt.RandFlipd(KEYS, flip, 1)])
        loader = data.ThreadDataLoader(kind(cases, transform, **options))
        wanted = list(loader)
        return ppa.from_torch(loader, quiet=True), wanted

    pipeline, wanted = converted(data.CacheDataset, 1, progress=False)
    assert "cache is not used" in pipeline.origin.summary
    store = ppa.build(pipeline, "store", split="spacingd", quiet=True)
    assert_same(ppa.Loader(pipeline, store, workers=0), wanted)
    for kind, options in ((data.PersistentDataset, {"cache_dir": "cache"}), (data.Dataset, {})):
        pipeline, wanted = converted(kind, 0, **options)
        assert_same(ppa.Loader(pipeline, store, workers=0), wanted)
    loader = pipeline.origin.loader
    for key in KEYS:
        (tmp_path / f"{key}s").rename(tmp_path / key)
    assert_same(ppa.Loader(loader, store, workers=0), wanted)
    for key in KEYS:
        (tmp_path / key).rename(tmp_path / f"{key}s")
    write_case(tmp_path, 1, offset=5)
    with pytest.raises(StoreError, match=r"1\.nii\.gz"):
        ppa.Loader(pipeline, store, workers=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lazy", "stages"),
    [
        (data.Dataset, True, ["load_imaged", "rand_zoomd"]),
        (data.CacheDataset, True, ["load_imaged", "spacingd", "apply_pending", "rand_zoomd"]),
        (data.Dataset, None, ["load_imaged", "orientationd", "rand_zoomd"]),
    ],
)
def test_transforms_that_resample_together_stay_together(cases, kind, lazy, stages):
    orient, space = resample()
    space.lazy = True
    zoom = mt.RandZoomd(KEYS, 1, 1.3, 1.3, lazy=True, **MODES)
    loader = data.DataLoader(kind(cases[:2], mt.Compose([load(), orient, space, zoom], lazy=lazy)))
    pipeline = ppa.from_torch(loader, quiet=True)
    assert names(pipeline) == stages
    assert_same(ppa.Loader(pipeline, workers=0), loader)


class Noise(mt.Randomizable):
    """It is not seeded by a `Compose`, so it draws from the generator that its class shares."""

    def __call__(self, image):
        return image + self.R.rand()


class Volumes(Dataset):
    def __init__(self, paths):
        noise = Noise()
        self.paths = paths
        self.transform = mt.Compose(
            [mt.LoadImage(), lambda image: noise(image * 0), mt.RandFlip(0.5)]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return self.transform(path) if self.transform else path


def test_the_generator_that_monais_classes_share_is_seeded_for_each_sample(cases):
    pipeline = ppa.from_torch(data.DataLoader(Volumes([cases[0]["image"]] * 4)), quiet=True)
    assert names(pipeline) == ["load_image", "lambda", "rand_flip"]
    drawn = [[float(it.max()) for it in ppa.Loader(pipeline, workers=n)] for n in (0, 2)]
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 4
    with pytest.raises(ppa.InputError, match="would freeze"):
        ppa.build(pipeline, "store", split="lambda", quiet=True)


class Pairs(Dataset):
    def __init__(self, cases):
        self.cases = cases
        self.prepare = mt.Compose([load(), resample()[1], mt.RandFlipd(KEYS, 1, 0)])

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, index):
        made = self.prepare(self.cases[index])
        return made["image"], made["label"].long()


@pytest.mark.slow
def test_a_dataset_of_ones_own_may_do_more_with_the_result(cases):
    loader = data.DataLoader(Pairs(cases))
    pipeline = ppa.from_torch(loader, quiet=True)
    store = ppa.build(pipeline, "store", split="spacingd", quiet=True)
    assert_same(ppa.Loader(pipeline, store, workers=1), loader)


def test_importing_monai_moves_no_other_generators_seed(monkeypatch):
    def draw():
        RandomGenerators(held := np.random.default_rng()).seed(3)
        return held.random()

    with_monai = draw()
    monkeypatch.delitem(sys.modules, "monai.transforms.transform")
    assert draw() == with_monai


def flipping():
    return mt.Compose([mt.LoadImage(ensure_channel_first=True), mt.RandAxisFlip(0.7)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ArrayDataset", "ImageDataset"])
def test_an_image_and_its_label_that_are_seeded_alike_stay_in_line(cases, kind):
    paths = [cases[0]["image"]] * 6
    if kind == "ArrayDataset":
        dataset = data.ArrayDataset(paths, flipping(), paths, flipping())
    else:
        image, label = (mt.Compose([mt.EnsureChannelFirst(), mt.RandAxisFlip(0.7)]) for _ in "ab")
        dataset = data.ImageDataset(paths, paths, transform=image, seg_transform=label)
    pipeline = ppa.from_torch(data.DataLoader(dataset, batch_size=6), quiet=True)
    ((images, labels),) = ours = list(ppa.Loader(pipeline, workers=2))
    assert torch.equal(images, labels)
    assert len(images.as_tensor().unique(dim=0)) > 1
    assert_same(ppa.Loader(pipeline, workers=0), ours)


def test_datasets_that_line_up_only_by_equal_seeds_are_refused(cases):
    members = [data.Dataset([it[key] for it in cases], flipping()) for key in KEYS]
    with pytest.raises(ppa.InputError, match="equal seeds"):
        ppa.from_torch(data.DataLoader(data.ZipDataset(members), num_workers=1))


@pytest.mark.slow
def test_what_a_copy_of_the_transforms_did_can_be_inverted(cases):
    """A spawned worker has such a copy."""
    transform = mt.Compose([load(), mt.RandFlipd(KEYS, 1, 0)])
    pipeline = ppa.from_torch(data.DataLoader(data.Dataset(cases[:1], transform)), quiet=True)
    (batch,) = ppa.Loader(cloudpickle.loads(cloudpickle.dumps(pipeline)), workers=0)
    (item,) = data.decollate_batch(batch)
    assert torch.equal(transform.inverse(item)["image"], load()(cases[0])["image"])


def test_a_patch_does_not_take_its_volume_along(cases):
    transform = mt.Compose([load(), mt.RandSpatialCropSamplesd(KEYS, 4, num_samples=2)])
    pipeline = ppa.from_torch(data.Dataset(cases[:1], transform), quiet=True)
    for patch in ppa.Dataset(pipeline)[0]:
        assert patch["image"].untyped_storage().nbytes() == 4**3 * 4
        assert patch["image"].applied_operations


def test_a_store_can_name_nothing_of_monais_but_an_enum():
    flat, dtype, _ = serialize_value([enums.SpaceKeys.RAS])
    assert deserialize_value(flat, dtype, flat.shape)[0] is enums.SpaceKeys.RAS
    head = json.dumps({"MONAI enum": ["deprecated", "RAS"]}).encode()
    forged = np.frombuffer(len(head).to_bytes(8, "little") + head, np.uint8)
    with pytest.raises(ValueError, match="no enum"):
        deserialize_value(forged, "tree", forged.shape)


def test_other_values_are_read_without_importing_monai():
    script = """import sys; from ppa.store.values import *
print(deserialize_value(*serialize_value({"a": (1, b"x")})), "monai" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "{'a': (1, b'x')} False\n"


@pytest.mark.slow
def test_the_manuals_script_runs(cases):
    shutil.copytree(Path(cases[0]["image"]).parents[1], ".", dirs_exist_ok=True)
    script = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/guides/monai.md").read_text(), re.M | re.S
    )
    exec(script[0], scope := {})
    assert scope["patches"].shape == (8, 1, 8, 8, 8)
    assert scope["patches"].affine.shape == (8, 4, 4)
