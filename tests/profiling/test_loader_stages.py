"""The times of batch stages, and of the user's own transforms and collate function."""

import random
import time

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets
from torchvision import transforms as T

import ppa
from conftest import STAGES, pipeline_on
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import preview_samples
from ppa.engine.stage_profile import profile_stages
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.profiling.estimates import stage_records
from ppa.profiling.loader_stages import time_loader_stages


def spend(microseconds):
    """Use so much of this thread's CPU time, however busy the machine is."""
    until = time.thread_time_ns() + 1000 * microseconds
    while time.thread_time_ns() < until:
        pass


class Wobble:
    def __call__(self, image):
        spend(3000)
        return image.rotate(random.choice([0, 180]))


def slow_collate(items):
    spend(1000 * len(items))
    return default_collate(items)


def timed(pipeline):
    listing = preview_samples(pipeline)
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=False)
    stages = stage_records(pipeline, profile_stages(pipeline, listing))
    rows = run_in_subprocess(lambda: time_loader_stages(pipeline, listing, stages, 0.2), "fork")
    tables = ("_batch_stages", "_original_stages")
    return [{it.stage: it for it in rows if it.table == table} for table in tables]


def test_the_originals_stages_have_the_users_names_and_their_own_times(photos):
    steps = T.Compose([T.RandomResizedCrop(16), Wobble(), T.ToTensor()])
    loader = DataLoader(datasets.ImageFolder(photos, steps), 4, collate_fn=slow_collate)
    ours, theirs = timed(ppa.from_torch(loader, quiet=True))
    assert [(name, it.kind) for name, it in theirs.items()] == [
        ("reading files", "storage"),
        ("decode_image", "decode"),
        ("RandomResizedCrop", "augment"),
        ("Wobble", "augment"),
        ("ToTensor", "transform"),
        ("slow_collate", "collate"),
    ]
    assert 3000 <= theirs["Wobble"].cpu_us < 6000
    assert all(1000 <= it["slow_collate"].cpu_us < 2000 for it in (ours, theirs))


def test_timms_mixing_and_erasing_count_as_augmentation(photos):
    from timm.data import FastCollateMixup, create_dataset, create_loader

    loader = create_loader(
        create_dataset("", str(photos)),
        (3, 32, 32),
        batch_size=4,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        collate_fn=FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=3),
        device=torch.device("cpu"),
    )
    ours, theirs = timed(ppa.from_torch(loader, quiet=True))
    assert list(ours) == ["mixup", "batch_erasing"]
    assert [name for name, it in theirs.items() if it.kind == "augment"] == [
        *("RandomResizedCropAndInterpolation", "RandomHorizontalFlip", "RandAugment"),
        *("FastCollateMixup", "RandomErasing"),
    ]


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (STAGES, {}),  # whose images are written straight into the batch
        ([*STAGES, {"mixup": {"classes": 3}}], {"mixup": "augment"}),
        (["decode_image"], {"collating": "collate"}),  # which pads them
    ],
)
def test_a_specs_batch_stages_and_padding_are_timed(photos, stages, expected):
    ours, theirs = timed(pipeline_on(photos, stages))
    assert ({name: it.kind for name, it in ours.items()}, theirs) == (expected, {})
    assert all(it.cpu_us > 0 for it in ours.values())
