"""Labels from class folders: empty classes, and samples outside them."""

import os

import pytest

import ppa
from conftest import pipeline_on, write_photos
from source_checks import (
    keys,
    listing_of,
    touch,
)


def test_an_empty_class_keeps_its_label_under_a_glob():
    touch("set/cat/1.png", "set/dog/.keep", "set/eel/1.png")
    for path in ("set", "set/*/*.png", "set/**"):
        assert listing_of(path, labels="folders").catalog.labels.tolist() == [0, 2]
    assert listing_of("set/[ce]*/*", labels="folders").catalog.labels.tolist() == [0, 1]


def test_many_samples_outside_the_class_folders_are_refused():
    touch("set/cover.png", "set/small/1.png", "set/small/2.png")
    assert len(keys("set", labels="folders")) == 2
    touch("set/1.png", "set/2.png")
    with pytest.raises(ppa.InputError, match=r"3 samples outside its class folders, such as 1.png"):
        keys("set", labels="folders")
    assert len(keys("set/*/**", labels="folders")) == 2


@pytest.mark.parametrize("out", ["bee", "bee/store"])
def test_no_store_is_built_where_it_would_hide_an_empty_class(out, tmp_path):
    folder = write_photos(tmp_path / "photos", 6)
    (folder / "bee").mkdir()
    with pytest.raises(ppa.InputError, match="bee is a class without samples"):
        ppa.build(pipeline_on(folder), folder / out, split="packed")
    assert not os.listdir(folder / "bee")
