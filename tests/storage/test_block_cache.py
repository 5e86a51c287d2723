"""The disk cache of a remote store's blocks."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest

import ppa
from conftest import epoch_of

BUILD = {"split": "resize", "shard_size": "25kB", "quiet": True}


@pytest.fixture
def built(s3, pipeline):
    return ppa.build(pipeline, f"{s3.url}/store", **BUILD)


def cached_bytes():
    return sum(it.stat().st_size for it in Path("cache/ppa-cache").iterdir() if it.suffix)


def test_ranks_share_a_cache_that_outlives_them(s3, pipeline, built):
    expected, context = epoch_of(ppa.Loader(pipeline)), multiprocessing.get_context("fork")
    ranks = [
        ppa.Loader(pipeline, built, rank=rank, world_size=3, cache_dir="cache") for rank in range(3)
    ]
    s3.behave(delay_s=0.2)  # so that they want the same blocks at once
    for process in (processes := [context.Process(target=list, args=[it]) for it in ranks]):
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0, 0, 0]
    assert s3.behave()["GET"] == len(built.blocks[1])

    damaged = next(Path("cache/ppa-cache").glob("*.block"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    later = ppa.Loader(pipeline, built, cache_dir="cache")
    s3.behave()
    assert np.array_equal(epoch_of(later), expected)
    assert s3.behave()["GET"] == 1


def test_a_cache_keeps_to_its_limit_and_still_saves_requests(s3, pipeline, built):
    other = ppa.build(pipeline, f"{s3.url}/other", **{**BUILD, "split": "decode_image"})
    for store in (other, built):
        loader = ppa.Loader(pipeline, store, shuffle="block", cache_dir="cache", cache_size="80kB")
        list(loader)
        s3.behave()
        list(loader)
        assert 40_000 < cached_bytes() <= 80_000
        assert 0 < s3.behave()["GET"] < len(store.blocks[1])
