import io
import pathlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ppa
from conftest import only_batch, pixels, same
from ppa.errors import BadValueError


def saved(save, *given, **named):
    save(file := io.BytesIO(), *given, **named)
    return file.getvalue()


def decoded(data, **options):
    return ppa.DecodeNumpy(**options).apply(memoryview(data), np.empty(0))


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from("CF"),
    st.sampled_from([np.save, np.savez, np.savez_compressed]),
)
def test_an_array_comes_back_in_c_order_and_native_bytes(array, order, save):
    found = decoded(saved(save, np.array(array, order=order)))
    np.testing.assert_array_equal(found, array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert found.flags.c_contiguous
    assert found.flags.writeable


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_damage_is_a_bad_value(save):
    data = saved(save, array := np.arange(6.0).reshape(2, 3))
    for end in range(len(data)):
        with pytest.raises(BadValueError):
            decoded(data[:end])
    for place, flip in np.ndindex(len(data), 8):
        changed = bytearray(data)
        changed[place] ^= 1 << flip
        try:
            found = decoded(bytes(changed))
        except BadValueError:
            continue
        assert save is np.save or np.array_equal(found, array)  # only .npz has a checksum


class Planted:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("unpickled"),)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickled_objects_are_refused_unread(save):
    with pytest.raises(BadValueError, match="pickled objects"):
        decoded(saved(save, np.array([Planted()])))
    assert not pathlib.Path("unpickled").exists()


def test_one_of_several_arrays_must_be_named():
    data = saved(np.savez, x=[1], y=[2])
    assert decoded(data, array="y").tolist() == [2]
    with pytest.raises(BadValueError, match="its arrays are x, y"):
        decoded(data)
    with pytest.raises(BadValueError, match='no array "z", only x, y'):
        decoded(data, array="z")


def test_a_folder_of_arrays_loads_alike_from_a_store_and_a_damaged_one_is_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for n in range(6):
        np.save(folder / f"{n}.npy", np.asfortranarray(np.full((1 + n // 3, 2), n, ">i2")))
    pipeline = ppa.Pipeline(source=ppa.Files(path=folder, field="x"), stages=["decode_numpy"])
    batch = only_batch(pipeline)
    assert batch["x"][:, 0, 0].tolist() == list(range(6))
    assert same(only_batch(pipeline, ppa.build(pipeline, "store", split="decode_numpy")), batch)
    first = next(iter(ppa.Loader(pipeline, batch_size=2, shuffle=False)))
    assert first["x_length"].tolist() == [1, 1]
    (folder / "4.npy").write_bytes(saved(np.save, np.zeros(9))[:-1])
    with pytest.raises(ppa.SampleError, match=r"4\.npy: decode_numpy failed: it has 71 bytes"):
        only_batch(pipeline)


def test_several_arrays_become_fields_that_other_ops_take(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for n in range(4):
        np.savez(
            folder / f"{n}.npz", picture=pixels(n, 8, 8), label=n, unused=np.array([Planted()])
        )
    unpack = {"unpack_npz": {"arrays": {"image": "picture", "target": "label"}}}
    stages = [unpack, {"center_crop": {"size": 4, "field": "image"}}]
    pipeline = ppa.Pipeline(source=ppa.Files(path=folder, field="file"), stages=stages)
    assert ppa.Pipeline(**pipeline.to_dict()) == pipeline
    assert ppa.check(pipeline).failures == []
    for store in (None, ppa.build(pipeline, "store", split="unpack_npz")):
        batch = only_batch(pipeline, store)
        assert list(batch) == ["image", "target"]
        assert batch["target"].tolist() == [0, 1, 2, 3]
        np.testing.assert_array_equal(batch["image"][3], pixels(3, 8, 8)[2:6, 2:6])


@pytest.mark.parametrize("names", [["image", "label"], ["label", "image"]])
def test_arrays_may_be_called_label_and_as_the_sources_field(tmp_path, names):
    (folder := tmp_path / "data" / "cats").mkdir(parents=True)
    for n in range(4):
        np.savez(folder / f"{n}.npz", image=pixels(n, 8, 8), label=n + 3)
    stages = [{"unpack_npz": {"arrays": names}}, {"center_crop": {"size": 4}}]
    pipeline = ppa.Pipeline(source=ppa.Files(path=folder, field="image"), stages=stages)
    assert ppa.check(pipeline).failures == []
    for split in (None, "packed", "unpack_npz", "center_crop"):
        batch = only_batch(pipeline, split and ppa.build(pipeline, split, split=split))
        assert batch["label"].tolist() == [3, 4, 5, 6]
        np.testing.assert_array_equal(batch["image"][3], pixels(3, 8, 8)[2:6, 2:6])
    with pytest.raises(ppa.SpecError, match="taken by the source's classes"):
        ppa.Pipeline(source=ppa.Files(path=folder.parent, labels="folders"), stages=stages)
