"""A batch's memory is free as soon as its holder lets go, with no help from the collector."""

import gc
import weakref

import pytest
import torch

import ppa
from conftest import pipeline_on
from ppa.engine.buffers import ImagePool
from ppa.pytorch.batch_tensors import to_device


@pytest.fixture(autouse=True)
def _without_the_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"channels_last": True}, {"dtype": "uint8"}],
)
def test_a_loader_keeps_no_batch_that_it_has_given(pipeline, options):
    loader = ppa.Loader(pipeline, batch_size=2, workers=1, **options)
    given = [weakref.ref(batch["image"]) for batch in loader]
    assert [it() for it in given[:-2]] == [None] * 10


def test_moving_a_batch_keeps_neither_it_nor_its_copy():
    batch = {"views": [torch.zeros(2)]}
    moved = to_device(batch, torch.device("meta"))
    tensors = [weakref.ref(it["views"][0]) for it in (batch, moved)]
    del batch, moved
    assert [it() for it in tensors] == [None, None]


def test_a_large_image_of_any_size_keeps_its_memory_only_while_a_view_of_it_is_held():
    pool = ImagePool()
    first = pool.empty((1000, 1200), "uint8")
    address, row = first.ctypes.data, torch.from_numpy(first[7])
    del first
    assert pool.empty((1000, 1200), "uint8").ctypes.data != address
    del row
    assert pool.empty((1200, 1200), "uint8").ctypes.data != address
    assert pool.empty((1000, 1100), "uint8").ctypes.data == address


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_listed_images_that_are_held_are_not_written_to_again(photos, executor):
    stages = ["decode_image", ppa.RandomResize(size=(300, 320)), "normalize", "detection_targets"]
    with ppa.Loader(pipeline_on(photos, stages), batch_size=2, executor=executor) as loader:
        held = [(batch["image"][0], batch["image"][0].clone()) for batch in loader]
        assert sum(1 for _ in loader) == len(held)
    assert all(image.equal(copy) for image, copy in held)
