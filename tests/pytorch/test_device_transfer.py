"""A loader with `device` delivers its batches there."""

import pytest

import ppa


def test_a_device_that_does_not_exist_is_refused(pipeline):
    for name in ("cuda:99", "abacus"):
        with pytest.raises(ppa.InputError, match="can't be used"):
            ppa.Loader(pipeline, device=name)


def test_batches_arrive_on_the_device_asked_for(pipeline, store):
    batch = next(iter(ppa.Loader(pipeline, store, batch_size=5, device="meta")))
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}
    assert batch["image"].shape == (5, 3, 32, 32)
