"""Stores keep seek tables beside JPEG files, give them to the decoder, and show them to nobody."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ppa
from conftest import encoded, pipeline_on, pixels, same
from ppa import machine
from ppa.building import store_writer
from ppa.engine.sample_index import SampleIndex
from ppa.ops.decoders.jpeg import make_seek_table
from ppa.pipeline.strategy import BLOCK_BYTES
from ppa.profiling.seek_tables import with_seek_tables
from ppa.results.records import SplitRecord
from ppa.sources.dispatch import list_source
from ppa.store.store import allocate_bytes

STAGES = ["decode_image", {"random_resized_crop": {"size": 24}}, "random_flip"]
FILES = [
    *(encoded(pixels(n, 90 + 7 * n, 150 - 5 * n), subsampling=n % 3) for n in range(9)),
    encoded(pixels(9, 100, 100), restart_marker_blocks=3),
    encoded(pixels(10, 100, 100), progressive=True),
    encoded(pixels(11, 30, 30)),
    encoded(pixels(12, 50, 50), "PNG"),
]


def on_files(files, folder=Path("images"), first=0):
    (folder / "class").mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(files, first):
        (folder / "class" / f"{number:03d}.jpg").write_bytes(data)
    return pipeline_on(folder.absolute(), STAGES)


def packed(pipeline, out="store", **options):
    return ppa.build(pipeline, out, **{"split": "packed", "quiet": True, "workers": 1, **options})


def assert_loads_as_the_source(pipeline, store, **options):
    batches = ppa.Loader(pipeline, store, batch_size=5, workers=1, verify=True, **options)
    assert same(list(batches), list(ppa.Loader(pipeline, batch_size=5, workers=1)))


def tables_read(index, prefetch=None):
    rows = index.source_order()
    column = (
        index.parts[0].reader.request(rows, prefetch).read(slice(None), allocate_bytes)["image"]
    )
    return column.seek_tables and [bytes(column.seek_tables[n]) for n in range(len(rows))]


@pytest.mark.parametrize("codec", ["none", "zstd"])
@pytest.mark.parametrize("cache", ["warm", "cold", "memory"])
def test_every_local_reader_gives_each_file_its_table(codec, cache):
    store = packed(pipeline := on_files(FILES), codec=codec, shard_size="40kB")
    index = SampleIndex.from_store(pipeline, store).with_cache(cache, False, 1)
    assert tables_read(index) == list(map(make_seek_table, FILES))
    assert sum(map(bool, tables_read(index))) == 10
    assert_loads_as_the_source(pipeline, store, cache=cache)


def test_a_store_at_a_url_fetches_tables_only_with_whole_blocks(s3):
    store = packed(pipeline := on_files(FILES), f"{s3.url}/store")
    index = SampleIndex.from_store(pipeline, store)
    s3.behave()
    assert tables_read(index) is None
    assert s3.behave()["GET"] == len(FILES)
    assert tables_read(index, prefetch=np.arange(0)) == list(map(make_seek_table, FILES))
    assert s3.behave()["GET"] == 1
    index.read_pool.stop()


def test_tables_that_do_not_fit_in_ram_are_not_read(monkeypatch):
    index = SampleIndex.from_store(pipeline := on_files(FILES), packed(pipeline))
    monkeypatch.setattr(machine, "usable_ram_bytes", lambda: 100)
    direct = index.with_cache(None, False, 1)
    if direct.parts[0].reader is index.parts[0].reader:
        pytest.skip("this file system can't read past the page cache")
    assert tables_read(direct) is None


def test_readers_of_a_store_see_only_the_files():
    store = packed(on_files(FILES))
    assert list(store) == [{"image": data} for data in FILES]
    rows = pa.ipc.open_file(store.shard_paths[0]).read_all().sort_by("ppa.key")
    assert rows["image"].to_pylist() == FILES
    assert store.manifest.parts[0].fields == store.manifest.parts[0].seek_tables == ["image"]
    assert ppa.verify(store.path, on_files([])).ok


def test_only_jpegs_that_go_to_a_plain_decoder_and_on_to_an_op_get_tables():
    folder = on_files(FILES).source.path
    turned = [{"decode_image": {"exif": "apply"}}, *STAGES[1:]]
    for number, stages in enumerate([[], ["decode_image"], turned]):
        assert not packed(pipeline_on(folder, stages), f"{number}").manifest.parts[0].seek_tables
    assert not packed(on_files(FILES[-3:], Path("others"))).manifest.parts[0].seek_tables


def test_a_mix_of_splits_has_tables_for_its_packed_part():
    store = packed(pipeline := on_files(FILES), split="none=0.2,packed=0.5,decode_image=0.3")
    assert [part.seek_tables for part in store.manifest.parts] == [[], ["image"], []]
    assert_loads_as_the_source(pipeline, store)


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_an_update_keeps_shards_that_have_no_tables(codec, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_writer, "seekable_fields", lambda *_: [])
        (old,) = packed(on_files(FILES[:5]), codec=codec).manifest.shards
    store = packed(pipeline := on_files(FILES[5:], first=5), codec=codec)
    assert old in store.manifest.shards
    tables = tables_read(SampleIndex.from_store(pipeline, store))
    assert tables == [b""] * 5 + list(map(make_seek_table, FILES[5:]))
    assert_loads_as_the_source(pipeline, store)


def test_an_update_drops_the_table_of_a_file_that_has_changed():
    packed(on_files(FILES))
    store = packed(pipeline := on_files(FILES[3:4]))
    tables = tables_read(SampleIndex.from_store(pipeline, store))
    assert tables == list(map(make_seek_table, [FILES[3], *FILES[1:]]))


def test_a_damaged_table_is_found_by_its_checksum():
    store = packed(pipeline := on_files(FILES))
    shard = Path(shutil.copytree(store, "copy"), store.manifest.shards[0].name)
    table = make_seek_table(FILES[0])
    shard.write_bytes(shard.read_bytes().replace(table, bytes(len(table))))
    with pytest.raises(ppa.ReadError, match="checksum"):
        list(ppa.Loader(pipeline, "copy", verify=True, workers=1))


def test_a_damaged_file_gives_the_same_batch_or_error_with_and_without_a_store():
    half = len(FILES[0]) // 2
    pipeline = on_files([FILES[0][:half] + FILES[0][half + 300 :], FILES[1]])
    store = packed(pipeline)
    assert_loads_as_the_source(pipeline, store)
    store = packed(pipeline := on_files([FILES[0][:half]]))
    for place in None, store:
        with pytest.raises(ppa.SampleError, match="ends early"):
            list(ppa.Loader(pipeline, place, workers=1))


def test_blocks_stay_large_and_hardly_overlap():
    large = encoded(pixels(0, 300, 300), quality=95)
    store = packed(on_files([large, large, FILES[-1]] * 100))
    ranges = store.blocks[1]
    assert len(ranges) <= store.bytes_total // BLOCK_BYTES + 2
    assert ranges[:, 2].sum() < 1.02 * store.bytes_total


def test_a_profile_counts_the_tables_before_it_builds_anything():
    size = sum(map(len, FILES)) / len(FILES)
    known = {"bytes_per_sample": size, "raw_bytes_per_sample": size, "split": "packed"}
    plain = SplitRecord(**{it.name: 0 for it in dataclasses.fields(SplitRecord)} | known)
    (counted,) = with_seek_tables(pipeline := on_files(FILES), list_source(pipeline), [plain])
    tables = sum(len(make_seek_table(it)) for it in FILES) / len(FILES)
    assert counted.bytes_per_sample == pytest.approx(size + tables)


def test_a_field_may_not_have_the_name_of_a_table():
    pipeline = ppa.Pipeline(
        source=ppa.PythonSource(call=lambda: [1], field="ppa.seek.x"), stages=[]
    )
    with pytest.raises(ppa.InputError, match="Rename"):
        packed(pipeline)
