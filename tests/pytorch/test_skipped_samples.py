import errno
import functools
import os

import numpy as np
import pytest

import ppa
from conftest import (
    epoch_of,
    only_batch,
    pipeline_on,
    same,
    write_photos,
)


def test_a_bad_sample_online_is_replaced_alike_on_every_strategy_and_counted(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 12))
    for name in ("cat/000.jpg", "dog/004.jpg"):
        (tmp_path / "photos" / name).write_bytes(b"no")
    options = {"on_error": "skip", "with_index": True, "shuffle": False, "batch_size": 12}
    (batch,) = loader = ppa.Loader(pipeline, **options)
    assert np.flatnonzero(batch["index"].numpy() != np.arange(12)).tolist() == [0, 5]
    in_own_turn = only_batch(pipeline, indices=batch["index"].unique())["image"]
    is_new = [not any(same(image, it) for it in in_own_turn) for image in batch["image"]]
    assert np.flatnonzero(is_new).tolist() == [0, 5]  # a substitute has draws of its own
    assert same(batch["label"], batch["index"] // 4)
    assert (loader.skipped >= 2, [os.path.basename(name) for name in loader.rejects]) == (
        True,
        ["000.jpg", "004.jpg"],
    )
    store = ppa.build(pipeline, "store", split="packed")
    assert same(list(ppa.Loader(pipeline, store, executor="processes", **options)), [batch])
    with pytest.raises(ppa.SampleError, match="raise max_rejects"):
        list(ppa.Loader(pipeline, max_rejects=1, **options))


def test_a_substitute_never_comes_from_outside_the_subset(tmp_path):
    pipeline = pipeline_on(write_photos(tmp_path / "photos", 12))
    (tmp_path / "photos/cat/000.jpg").write_bytes(b"no")
    loader = ppa.Loader(pipeline, indices=[0, 7, 8], on_error="skip", with_index=True)
    assert {index for _ in range(9) for index in epoch_of(loader, "index").tolist()} == {7, 8}


@pytest.mark.parametrize(
    "kind", [functools.partial(OSError, errno.EIO), FileNotFoundError, TimeoutError]
)
def test_an_io_error_is_never_taken_for_a_bad_sample(tmp_path, kind):
    def unlucky(_):
        raise RuntimeError("Input/output error") from kind("why")

    folder = write_photos(tmp_path / "photos", 6)
    loader = ppa.Loader(pipeline_on(folder), on_error="skip")
    with pytest.raises(ppa.ReadError, match="Input/output error"):
        ppa.build(pipeline_on(folder, [unlucky]), "store", split="unlucky", on_error="skip")
    (folder / "cat/000.jpg").unlink()
    with pytest.raises(ppa.ReadError, match=r"000.jpg can't be read"):
        list(loader)
