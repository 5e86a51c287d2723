import json
import shutil
import tempfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torchvision import tv_tensors

import ppa
from conftest import epoch_of, pixels
from ppa.errors import BadValueError
from ppa.pipeline.strategy import CODECS
from ppa.store.values import deserialize_value, serialize_value

dtypes = arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.unicode_string_dtypes()
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
values = arrays.arrays(dtypes, shapes) | st.binary() | st.text()


@settings(max_examples=6, phases=[Phase.explicit, Phase.generate])
@example([np.zeros(2, ">M8[ms]")], "none")
@given(st.lists(values, min_size=25, max_size=40), st.sampled_from(CODECS))
def test_shards_round_trip_every_dtype_and_shape(samples, codec):
    pipeline = ppa.Pipeline(source=ppa.PythonSource(call=lambda: samples, field="x"), stages=[])
    with tempfile.TemporaryDirectory() as folder:
        store = ppa.build(pipeline, folder, split="packed", codec=codec, workers=1, quiet=True)
        for got, wanted in zip([sample["x"] for sample in store], samples, strict=True):
            if isinstance(wanted, np.ndarray):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
                assert got.tobytes() == wanted.tobytes()
            else:
                assert got == wanted


PICTURE = Image.fromarray(pixels(0, 5, 7))


@pytest.mark.parametrize(
    "value",
    [
        *(PICTURE.convert(mode) for mode in ("RGB", "L", "P", "1", "RGBA", "CMYK", "F", "I")),
        torch.arange(6.0).reshape(2, 3).T,
        torch.ones(3, dtype=torch.bfloat16),
        torch.tensor(3),
        tv_tensors.Mask(torch.ones(2, 2, dtype=torch.uint8)),
        np.float32(1.5), 3, 2.5, float("inf"), True, None, {"a": [1, "b"]},
    ],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_a_value_comes_back_as_what_it_was(value):
    got = deserialize_value(*serialize_value(value))
    assert isinstance(got, type(value))
    if isinstance(value, Image.Image):
        assert (got.mode, got.tobytes()) == (value.mode, value.tobytes())
        assert np.array_equal(got.convert("RGB"), value.convert("RGB"))
    else:
        assert repr(got) == repr(value)


@pytest.mark.parametrize("value", [object(), (1, object()), np.array([None])])
def test_a_value_that_would_come_back_changed_is_refused(value):
    with pytest.raises(BadValueError, match="can't be stored"):
        serialize_value(value)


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
