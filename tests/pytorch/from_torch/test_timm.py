"""timm's `create_dataset` and `create_loader` give through ppa what they give by themselves."""

import io
import re
import shutil

import cloudpickle
import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from timm.data import AugMixDataset, FastCollateMixup, create_dataset, create_loader
from timm.data.loader import PrefetchLoader
from torch import distributed

import ppa
from conftest import ROOT, assert_identical, write_photos
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.pipeline.sources import FileList
from ppa.profiling.dataloader import TorchExecutor
from ppa.sources.dispatch import list_source

LEVEL = 1.01 / 255 / 0.224
PLAIN = {"is_training": True, "color_jitter": None}
"""Training, in which an image of one colour stays as it is."""


def timm_loader(folder, batch_size=8, dataset=None, **options):
    dataset = dataset or create_dataset("", str(folder))
    options = {"num_workers": 0, "device": torch.device("cpu"), **options}
    return create_loader(dataset, (3, 16, 16), batch_size, **options)


def through_ppa(loader, store=None, swap=True, **options):
    return ppa.Loader(
        ppa.from_torch(loader, swap=swap, quiet=True), store, **{"workers": 0} | options
    )


def assert_close(ours, theirs, level=LEVEL):
    assert len(ours) == len(theirs)
    for mine, wanted in zip(ours, theirs, strict=True):
        assert type(mine) is type(wanted)
        torch.testing.assert_close(mine[0], wanted[0], atol=level, rtol=0)
        torch.testing.assert_close(mine[1], wanted[1])


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """Eight classes, each with one image of one grey."""
    folder = tmp_path_factory.mktemp("flat")
    for number in range(8):
        (folder / str(number)).mkdir()
        Image.new("RGB", (20, 20), (10 + 32 * number,) * 3).save(folder / str(number) / "a.png")
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"use_prefetcher": False}, marks=pytest.mark.slow),
        pytest.param({"use_multi_epochs_loader": True, "num_workers": 1}, marks=pytest.mark.slow),
        pytest.param({"img_dtype": torch.float16, "mean": (0.5,) * 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_evaluation_gives_the_same_batches_from_ppas_own_ops(photos, options):
    loader = timm_loader(photos, 10, **options)
    ours = through_ppa(loader)
    assert isinstance(ours.pipeline.source, FileList)
    assert [it.key for it in ours.pipeline.stages][1:] == ["resize", "center_crop", "normalize"]
    assert ours.classes == ["cat", "dog", "émeu"]
    assert ours.dataset is loader.dataset
    assert_close(ours, loader)
    assert_close(ppa.Loader(cloudpickle.loads(cloudpickle.dumps(ours.pipeline))), loader)
    store = ppa.build(ours.pipeline, "store", split="center_crop", quiet=True)
    assert_identical(list(ppa.Loader(ours.pipeline, store, workers=2)), list(ours))


@pytest.mark.slow
@pytest.mark.parametrize("swap", [True, False])
def test_a_loader_starts_from_its_store_once_the_files_are_gone(photos, swap):
    loader = timm_loader(shutil.copytree(photos, "photos"))
    wanted = list(loader)
    store = ppa.build(
        ppa.from_torch(loader, swap=swap, quiet=True), "store", split="packed", quiet=True
    )
    shutil.rmtree("photos")
    assert_close(ppa.Loader(loader, store, workers=0), wanted)


def test_a_schedule_of_sizes_is_refused(photos):
    with pytest.raises(ppa.InputError, match="input_size_choices"):
        ppa.from_torch(timm_loader(photos, is_training=True, input_size_choices=[8, 16]))


def test_without_swaps_the_bits_are_timms(photos):
    loader = timm_loader(photos, 10)
    assert_identical(list(through_ppa(loader, swap=False)), list(loader))


def summaries(loader, epochs):
    """Of each batch, numbers that tell how it was mixed and erased, and in which order."""
    rows = []
    for _ in range(epochs):
        ((images, labels),) = loader
        erased = (images == 0).all(1).flatten(1).float().mean(1)
        own = labels.max(1).values if labels.ndim == 2 else labels
        colours = [len(it[0].unique()) for it in images]
        rows.append([erased[:4].mean(), erased[4:].mean(), own[0], colours[0], images[0].mean()])
    return np.round(np.array(rows, float), 3).T


@pytest.mark.parametrize(
    ("options", "mode", "batch_stages"),
    [
        ({}, "batch", ["mixup", "batch_erasing"]),
        pytest.param({}, None, [], marks=pytest.mark.slow),
        pytest.param({"re_split": True}, None, ["batch_erasing"], marks=pytest.mark.slow),
        pytest.param({"re_count": 2}, "elem", [], marks=pytest.mark.slow),
    ],
)
def test_mixing_and_erasing_have_timms_distribution(flat, options, mode, batch_stages):
    mix = mode and FastCollateMixup(0.8, 1.0, mode=mode, num_classes=8)
    loader = timm_loader(flat, collate_fn=mix, re_prob=0.5, **PLAIN, **options)
    ours = through_ppa(loader)
    assert [it.name for it in ours.pipeline.batch_stages] == batch_stages
    mine, wanted = next(iter(ours)), next(iter(loader))
    assert type(mine) is type(wanted)
    assert [(it.shape, it.dtype) for it in mine] == [(it.shape, it.dtype) for it in wanted]

    RandomGenerators(None).seed(0)
    for mine, wanted in zip(summaries(ours, 150), summaries(loader, 150), strict=True):
        assert scipy.stats.ks_2samp(mine, wanted, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("mode", ["batch", pytest.param("pair", marks=pytest.mark.slow)])
def test_mixup_is_switched_off_on_either_loader_and_the_store_stays_valid(flat, mode):
    loader = timm_loader(flat, collate_fn=FastCollateMixup(mode=mode, num_classes=8), **PLAIN)
    pipeline = ppa.from_torch(loader, quiet=True)
    ours = ppa.Loader(pipeline, ppa.build(pipeline, "store", split="decode_image", quiet=True))

    def is_mixed():
        return bool(next(iter(ours))[1].max(1).values.min() < 0.91)

    assert ours.mixup_enabled
    assert is_mixed()
    ours.mixup_enabled = False
    assert not loader.mixup_enabled
    assert not is_mixed()
    loader.mixup_enabled = True
    assert is_mixed()


@pytest.mark.slow
def test_augmentation_splits_share_one_crop_and_the_first_is_clean(photos):
    dataset = AugMixDataset(create_dataset("", str(photos)), num_splits=3)
    options = {"num_aug_splits": 3, "auto_augment": "rand-m9-n1-p0.3", "re_prob": 1.0}
    loader = timm_loader(photos, dataset=dataset, is_training=True, re_split=True, **options)
    ours = through_ppa(loader)
    assert isinstance(ours.pipeline.source, FileList)
    assert "RandAugment" in ours.pipeline.origin.swapped
    for batches in (list(ours), list(loader)):
        images, labels = (
            torch.cat([it[n].unflatten(0, (3, 8)) for it in batches], 1) for n in (0, 1)
        )
        assert images.shape == (3, 24, 3, 16, 16)
        assert (labels == labels[0]).all()
        assert (images == 0).flatten(2).any(2).sum(1).tolist() == [0, 24, 24]
        is_untouched = ((images[1] == images[0]) | (images[1] == 0)).flatten(1).all(1)
        assert 8 < is_untouched.sum() < 24


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_aug_repeats": 3, **PLAIN},
        {"use_multi_epochs_loader": True, **PLAIN},
    ],
    ids=str,
)
def test_a_rank_gets_the_samples_that_its_sampler_gives(flat, monkeypatch, options):
    with monkeypatch.context() as patch:
        patch.setattr(distributed, "get_world_size", lambda: 2)
        patch.setattr(distributed, "get_rank", lambda: 1)
        loader, twin = (timm_loader(flat, 2, distributed=True, **options) for _ in range(2))
    ours = through_ppa(loader)
    for epoch in range(3):
        if "num_aug_repeats" in options:
            ours.sampler.set_epoch(epoch)
            twin.sampler.set_epoch(epoch)
        assert_close(ours, twin)


@pytest.mark.slow
def test_a_broken_file_is_passed_over_as_by_timm(photos):
    shutil.copytree(photos, "photos")
    dataset = create_dataset("", "photos")
    with open(dataset.filename(5, absolute=True), "wb") as file:
        file.write(b"not a picture")
    loader = timm_loader("photos", dataset=dataset)
    with pytest.warns(UserWarning, match="runs whole"):
        assert_close(list(through_ppa(loader)), list(loader))


@pytest.mark.slow
def test_a_loader_that_reads_a_tar_is_converted_too(photos, monkeypatch):
    # Pillow 13.1 asks a tar's member for `fileno`, which it lacks, so timm alone can't read one.
    monkeypatch.setattr(
        "tarfile._FileInFile.fileno", lambda _: io.BytesIO().fileno(), raising=False
    )
    tar = shutil.make_archive("photos", "tar", photos)
    loader = timm_loader(tar)
    ours = through_ppa(loader, workers=1)
    assert ours.pipeline.stages[-1].key == "normalize"
    assert_close(ours, loader)


def test_the_profiles_original_is_timms_collate_function_and_prefetcher(photos, monkeypatch):
    seen, iterate = [], PrefetchLoader.__iter__
    monkeypatch.setattr(
        PrefetchLoader, "__iter__", lambda self: (seen.append(it) or it for it in iterate(self))
    )
    pipeline = ppa.from_torch(loader := timm_loader(photos), quiet=True)
    listing = list_source(pipeline).take(np.arange(24))
    executor = TorchExecutor(pipeline, SampleIndex.from_source(pipeline), 1, listing)
    assert len(list(executor.run([BatchTask(0, np.arange(8))]))) == 1
    assert_identical(seen[0], next(iter(loader)))


@pytest.mark.slow
def test_the_manuals_script_runs(tmp_path):
    write_photos(tmp_path / "imagenet" / "train", 64)
    script = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/guides/timm.md").read_text(), re.M | re.S
    )
    exec(script[0], scope := {})
    assert scope["images"].shape == (32, 3, 224, 224)
    assert scope["targets"].shape == (32, 1000)
    assert scope["targets"].max(1).values.min() > 0.9
