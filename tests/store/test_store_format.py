import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ppa
from conftest import epoch_of
from ppa.pipeline.strategy import CODECS

dtypes = arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.unicode_string_dtypes()
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
values = arrays.arrays(dtypes, shapes) | st.binary() | st.text()


@pytest.fixture(scope="module")
def samples():
    """Generated once, since a build for each example would take a second."""
    drawn = [np.zeros(2, ">M8[ms]")]
    generate = settings(max_examples=150, phases=[Phase.generate], derandomize=True)
    generate(given(values)(lambda value: drawn.append(value)))()
    return drawn


@pytest.mark.parametrize("codec", CODECS)
def test_shards_round_trip_every_dtype_and_shape(samples, codec):
    pipeline = ppa.Pipeline(source=ppa.PythonSource(call=lambda: samples, field="x"), stages=[])
    store = ppa.build(pipeline, "store", split="packed", codec=codec, workers=1, quiet=True)
    for got, wanted in zip([sample["x"] for sample in store], samples, strict=True):
        if isinstance(wanted, np.ndarray):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert got.tobytes() == wanted.tobytes()
        else:
            assert got == wanted


def test_plain_pyarrow_reads_the_samples_that_the_store_gives(store):
    keys, seen = sorted(store.keys.to_pylist()), 0
    for shard in json.loads((store.path / "manifest.json").read_text())["parts"][0]["shards"]:
        for row in pa.ipc.open_file(store.path / shard["name"]).read_all().to_pylist():
            image = np.frombuffer(row["image"], row["image.dtype"]).reshape(row["image.shape"])
            assert np.array_equal(image, store[keys.index(row["ppa.key"])]["image"])
            seen += 1
    assert seen == len(store) == 24
    assert len({store[position]["image"].shape for position in range(24)}) > 1


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b"x"), "wrong size"),
    ],
)
def test_a_missing_or_truncated_shard_is_refused_by_name(pipeline, store, tmp_path, harm, fault):
    copy, name = shutil.copytree(store, tmp_path / "copy"), store.manifest.shards[1].name
    harm(copy / name)
    with pytest.raises(ppa.StoreError, match=f"{name} .*{fault}"):
        ppa.Loader(pipeline, copy)


def test_a_shard_that_shrinks_under_a_loader_is_a_read_error(pipeline, store, tmp_path):
    loader = ppa.Loader(pipeline, copy := shutil.copytree(store, tmp_path / "copy"))
    (copy / store.manifest.shards[0].name).write_bytes(b"")
    with pytest.raises(ppa.ReadError, match="ends before byte"):
        epoch_of(loader)


def test_a_store_from_a_newer_release_is_refused(store, tmp_path):
    manifest = shutil.copytree(store, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(ppa.StoreError, match=r"format 99.*Upgrade ppa"):
        ppa.Store(manifest.parent)
