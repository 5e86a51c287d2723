import itertools
import os

import pytest

import ppa
from conftest import SPLITS, same
from ppa import machine
from ppa.storage.local_ranges import supports_direct_io


def built(pipeline, **options):
    store = ppa.build(pipeline, "store", shard_size="30kB", **{"split": "decode_image", **options})
    if not supports_direct_io(store.shard_paths[0]):
        pytest.skip("this file system can't read past the page cache")
    return store


def fetched(loader):
    """The least of a few epochs, since libraries are paged in from storage too."""
    counts = [machine.disk_bytes_read() for _ in range(4) if list(loader)]
    return min(after - before for before, after in itertools.pairwise(counts))


@pytest.mark.parametrize(
    "options",
    [
        *({"split": split} for split in SPLITS[1:]),
        {"codec": "zstd"},
        {"split": "none=0.3,packed=0.3,resize=0.4"},
    ],
    ids=str,
)
@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_reading_past_the_cache_gives_the_same_bits(pipeline, options, batch_size):
    loader = ppa.Loader(
        pipeline, built(pipeline, **options), batch_size=batch_size, cache="cold", verify=True
    )
    assert same(list(loader), list(ppa.Loader(pipeline, batch_size=batch_size)))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_processes_read_past_the_cache_too(pipeline, start_method):
    loader = ppa.Loader(
        pipeline,
        built(pipeline),
        batch_size=5,
        cache="cold",
        executor="processes",
        workers=1,
        start_method=start_method,
    )
    assert same(list(loader), list(ppa.Loader(pipeline, batch_size=5)))


def test_only_the_shards_that_fit_in_ram_stay_cached(pipeline, monkeypatch):
    store = built(pipeline)
    assert fetched(ppa.Loader(pipeline, store)) == 0
    if not (whole := fetched(ppa.Loader(pipeline, store, cache="cold"))):
        pytest.skip("this file system has no storage behind it")
    assert whole >= sum(store[n]["image"].nbytes for n in range(len(store)))

    monkeypatch.setattr(machine, "usable_ram_bytes", lambda: store.bytes_total // 2)
    assert 0.45 * whole < fetched(ppa.Loader(pipeline, store)) < 0.75 * whole
    assert fetched(ppa.Loader(pipeline, store, cache="warm")) == 0


def test_a_shard_that_is_cut_short_meanwhile_is_named(pipeline):
    store = built(pipeline)
    loader = ppa.Loader(pipeline, store, cache="cold", on_error="skip")
    os.truncate(store.shard_paths[1], 5000)
    with pytest.raises(ppa.ReadError, match=os.path.basename(store.shard_paths[1])):
        list(loader)


def test_every_cache_state_of_a_candidate_can_be_passed_on(pipeline, store):
    for cache in ("cold", "partial", "warm", "memory"):
        assert len(list(ppa.Loader(pipeline, store, batch_size=8, cache=cache))) == 3
    with pytest.raises(ppa.InputError, match='"warm"'):
        ppa.Loader(pipeline, store, cache="wram")
