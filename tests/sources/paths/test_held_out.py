"""Training and held-out data are never mixed unless the path names both."""

import re

import pytest

import ppa
from ppa.sources.paths.search import find_containers
from source_checks import keys, listing_of, touch
from tar_files import tar_values, write_tar


@pytest.mark.parametrize("labels", ["folders", "none"])
@pytest.mark.parametrize("pattern", ["", "/**/*.png"])
@pytest.mark.parametrize(
    "folders",
    [
        "train/cat dev/cat test/cat",
        "train/cat val/cat icons docs more other",
        "seg_train/cat seg_test/cat",
        "Training/cat Validation/cat",
        "train2017 val2017",
        "trainA testA",
        "TrainingData HoldOut",
        "imagesTr imagesTs",
        "train-clean-100/19 dev-other/84",
        "images/train images/eval",
        "cat/train cat/test dog/train dog/test",
        "cat dog val",
        "cat dog valid/cat valid/dog",
        "photos photos_test",
    ],
)
def test_folders_of_several_parts_are_refused(folders, pattern, labels):
    touch(*(f"set/{folder}/1.png" for folder in folders.split()))
    with pytest.raises(ppa.InputError, match=r"which are no classes|would be mixed"):
        keys(f"set{pattern}", labels=labels)


@pytest.mark.parametrize(
    "classes",
    [
        "bus car train",
        "bullet_train cat dog eel test_tube",
        "invalid valid",
        "control test",
        "development sport",
        "contest device festival valley",
    ],
)
def test_classes_that_only_sound_like_parts_are_classes(classes):
    touch(*(f"set/{name}/1.png" for name in classes.split()))
    assert listing_of("set", labels="folders").catalog.classes == tuple(classes.split())


@pytest.mark.parametrize("folders", ["test train", "cat test", "cat/test cat/train"])
def test_the_path_that_a_refusal_offers_takes_everything(folders):
    touch(*(names := [f"set/{folder}/1.png" for folder in folders.split()]))
    with pytest.raises(ppa.InputError) as refusal:
        keys("set", labels="folders")
    ending = re.search(r"end the path in (\S+)\.$", str(refusal.value))[1]
    assert [f"set/{key}" for key in keys(f"set{ending}", labels="folders")] == names


def test_parts_that_a_path_names_are_taken_but_never_as_classes():
    touch("set/train/cat/1.png", "set/val/cat/2.png", "set/test/cat/3.png")
    assert keys("set/{train,val}") == ["train/cat/1.png", "val/cat/2.png"]
    assert keys("set/**/train/**") == ["train/cat/1.png"]
    with pytest.raises(ppa.InputError, match="train and val, which are no classes"):
        keys("set/{train,val}", labels="folders")


def test_samples_named_for_several_parts_are_refused_unless_split_anew():
    touch(*(f"{to}/{part}_01.png" for to in ("all", "train") for part in ("train", "test")))
    with pytest.raises(ppa.InputError, match=r"test_01.png and train_01.png"):
        keys("all")
    assert len(keys("all/*train*")) == 1
    assert len(keys("all/*{train,test}*")) == len(keys("train")) == 2


@pytest.mark.parametrize("pattern", ["", "/**/*.tar"])
@pytest.mark.parametrize(
    "names",
    [
        "train-0.tar dev-0.tar",
        "train/0.tar eval/0.tar",
        "data.tar test.tar",
        "pets-000.tar pets-val-000.tar",
        "shard-0.tar holdout/shard-0.tar",
    ],
)
def test_containers_of_several_parts_are_refused(names, pattern):
    touch(*(f"set/{name}" for name in names.split()))
    with pytest.raises(ppa.InputError, match="would be mixed"):
        find_containers(f"set{pattern}", (".tar",))


def test_containers_of_one_part_or_of_named_parts_are_taken():
    touch("set/train-0.tar", "set/val-0.tar", "set/val-1.tar", "by/cat.tar", "by/test_tube.tar")
    assert len(find_containers("set/*-1.tar", (".tar",))) == 1
    assert len(find_containers("set/{train,val}*", (".tar",))) == 3
    assert len(find_containers("by", (".tar",))) == 2


def test_parts_inside_a_tar_file_are_refused_unless_its_name_says_which_it_is():
    for name in ("all.tar", "train.tar"):
        write_tar(name, {"data/train/1.bin": b"1", "data/val/2.bin": b"2"})
    with pytest.raises(ppa.InputError, match=r"all\.tar holds data/train and data/val"):
        tar_values("all.tar")
    assert tar_values("train.tar") == [b"1", b"2"]
