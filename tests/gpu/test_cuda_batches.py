"""A loader gives a GPU the CPU's bits, and reuses no buffer while it is being copied."""

import numpy as np
import pytest
import torch

import ppa
from conftest import only_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_gpu_gets_the_same_bits_even_when_its_copies_lag(pipeline, store, executor):
    from ppa.pytorch.device_transfer import _copy_stream

    expected = list(ppa.Loader(pipeline, store, batch_size=3))
    loader, kept = (
        ppa.Loader(pipeline, store, batch_size=3, device="cuda", executor=executor, workers=1),
        [],
    )
    for batch in loader:
        with torch.cuda.stream(_copy_stream(loader.device)):
            torch.cuda._sleep(20_000_000)  # a buffer given back early would now be overwritten
        kept.append({name: tensor.clone() for name, tensor in batch.items()})
    for got, wanted in zip(kept, expected, strict=True):
        assert got["image"].is_cuda
        assert torch.equal(got["image"].cpu(), wanted["image"])
        assert torch.equal(got["label"].cpu(), wanted["label"])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("where", ["cpu", "device"])
def test_normalising_on_a_gpu_gives_the_cpus_bits(pipeline, store, dtype, channels_last, where):
    options = {"dtype": dtype, "channels_last": channels_last}
    wanted = only_batch(pipeline, store, **options)["image"]
    got = only_batch(pipeline, store, device="cuda", normalize_on=where, **options)["image"]
    assert (got.is_cuda, got.dtype, got.stride()) == (True, dtype, wanted.stride())
    assert torch.equal(got.cpu(), wanted)


def test_buffers_for_a_gpu_are_pinned():
    from ppa.engine.buffers import BufferPool
    from ppa.pytorch.device_transfer import host_allocator

    pool = BufferPool(host_allocator(torch.device("cuda", 0)))
    assert torch.from_numpy(pool.lend("x", (4, 8), np.dtype("float32"))).is_pinned()


def test_buffers_that_processes_share_are_pinned(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=8, device="cuda", executor="processes")
    _, (delivery,) = next(loader._opened.stream.run(loader._opened.epochs.order().tasks(0, 8)))
    assert torch.from_numpy(delivery.fields["image"]).is_pinned()


def test_the_state_is_the_batch_handed_over_and_not_the_one_being_copied(pipeline, store):
    loader = ppa.Loader(pipeline, store, batch_size=4, device="cuda")
    next(iter(loader))
    assert loader.state_dict()["batches"] == 1
