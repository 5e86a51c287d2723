import os

import pytest
from torchvision.datasets import ImageFolder

import ppa
from conftest import pipeline_on, write_photos


def listed(path):
    loader = ppa.Loader(pipeline_on(path), shuffle=False, batch_size=100)
    return loader.classes, next(iter(loader))["label"].tolist()


def test_classes_and_labels_are_those_of_image_folder(photos):
    theirs = ImageFolder(photos)
    assert listed(photos) == (theirs.classes, theirs.targets)


def test_litter_is_ignored_and_shifts_no_label(tmp_path):
    folder = write_photos(tmp_path / "photos", 6)
    clean = listed(folder)
    for name in (".DS_Store", "cat/._000.jpg", "dog/Thumbs.db", ".ipynb_checkpoints/000.jpg"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"litter")
    assert listed(folder) == clean
    assert ppa.check(pipeline_on(folder)).notes == []


def test_upper_case_endings_count_and_other_files_are_mentioned(tmp_path):
    folder = write_photos(tmp_path / "photos", 6)
    (folder / "cat/000.jpg").rename(folder / "cat/000.JPEG")
    (folder / "cat/notes.txt").write_text("")
    check = ppa.check(pipeline_on(folder))
    assert check.source_samples == 6
    assert check.notes == ["Ignored 1 file with another ending, such as cat/notes.txt."]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    folder = write_photos(tmp_path / "photos", 6)
    (folder / "fox").symlink_to(write_photos(tmp_path / "more", 2, ["a"]))
    (folder / "cat/up").symlink_to(folder)
    (folder / "cat/self.jpg").symlink_to("self.jpg")
    assert listed(folder) == (["cat", "dog", "fox", "émeu"], [0, 0, 1, 1, 2, 2, 3, 3])


def test_a_glob_selects_and_a_folder_with_brackets_is_no_glob(tmp_path):
    assert listed(write_photos(tmp_path / "a", 6) / "*/00[0-1].jpg") == (["cat", "dog"], [0, 1])
    assert len(listed(write_photos(tmp_path / "set [1]", 6))[1]) == 6


def test_a_name_that_is_not_utf8_is_built_and_loaded(tmp_path):
    folder = write_photos(tmp_path / "photos", 3)
    (folder / "cat/000.jpg").rename(folder / os.fsdecode(b"cat/caf\xe9.jpg"))
    store = ppa.build(pipeline_on(folder), "store", split="none=0.5,resize=0.5")
    assert len(next(iter(ppa.Loader(pipeline_on(folder), store)))["image"]) == 3


def test_folders_for_training_and_testing_are_no_classes(tmp_path):
    for part, count in (("train", 6), ("val", 3)):
        write_photos(tmp_path / "set" / part, count)
    (tmp_path / "set/download.tgz").touch()
    with pytest.raises(ppa.InputError, match="train and val, which are no classes"):
        listed("set")
    assert len(ppa.init("set")) == 6


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(ppa.InputError, match=r"nowhere does not exist.*ppa.load's data"):
        ppa.check(pipeline_on("nowhere"))
    with pytest.raises(ppa.InputError, match="holds no samples: there are no files"):
        ppa.check(pipeline_on(tmp_path))
