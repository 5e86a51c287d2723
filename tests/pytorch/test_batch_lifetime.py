"""A batch's memory is free as soon as its holder lets go, with no help from the collector."""

import gc
import weakref

import pytest
import torch

import ppa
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
