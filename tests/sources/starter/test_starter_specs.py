"""`ppa init` on datasets as they are laid out."""

import os
import resource
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

import ppa
from conftest import encoded, only_batch, pixels, run_ppa
from ppa.sources.dispatch import list_source
from table_files import write


def pictures(*names):
    for name in names:
        write(f"set/{name}", encoded(pixels(0, 8, 8), "PNG"))


def started(place="set"):
    """The written spec's files, relative to `set`, and their classes' names."""
    ppa.init(place)
    listing = list_source(ppa.load("pipeline.yaml"))
    catalog = listing.catalog
    keys = [os.path.join(listing.root, catalog.key(n)) for n in range(len(listing))]
    labels = () if catalog.labels is None else catalog.labels
    return [os.path.relpath(key, "set") for key in keys], [catalog.classes[n] for n in labels]


@pytest.mark.parametrize(
    ("layout", "parts"),
    [
        ("{part}/{kind}/0.png", ["train", "val", "test"]),
        ("{part}/{kind}/0.png", ["Training", "Validation"]),
        ("{part}/{kind}/0.png", ["seg_train", "seg_test", "seg_pred"]),
        ("{part}/{kind}/0.png", ["train", "trainval", "dev", "icons"]),
        ("pets/images/{part}/{kind}/0.png", ["train", "test"]),
        ("{kind}/{part}/0.png", ["train", "val", "test"]),
    ],
)
def test_only_the_training_folder_is_taken(layout, parts):
    pictures(*(layout.format(part=part, kind=kind) for part in parts for kind in ("cat", "dog")))
    write("set/README.txt", "Pets")
    write(
        "set/sample_submission.csv", f"file,label\n{layout.format(part=parts[1], kind='cat')},0\n"
    )
    files = [layout.format(part=parts[0], kind=kind) for kind in ("cat", "dog")]
    assert started() == (files, ["cat", "dog"])
    assert only_batch(ppa.load("pipeline.yaml"))["label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("training", "others"),
    [
        (["train/a.csv", "train/b.csv"], ["val/a.csv", "test/a.csv"]),
        (["Train.csv"], ["Test.csv", "sample_submission.csv"]),
        (["train.csv"], ["trainval.csv", "val.csv"]),
        (["data.csv"], ["holdout.csv"]),
        (["data/train-00-of-02.csv", "data/train-01-of-02.csv"], ["data/dev-00-of-01.csv"]),
        (["de/train.csv", "en/train.csv"], ["de/eval.csv", "en/eval.csv"]),
        (["a_trn.csv", "b_trn.csv"], ["a_tst.csv"]),
    ],
)
def test_only_the_training_tables_are_taken(training, others):
    for name in training + others:
        write(f"set/{name}", "text,label\nsome words,1\n")
    assert started()[0] == [f"{name}#1" for name in training]


def test_a_corpus_in_three_files_gives_the_training_one():
    for part in ("train", "valid", "test"):
        write(f"set/wiki.{part}.txt", "Some words.\nMore words.\n")
    assert started() == (["wiki.train.txt"], [])


def test_parts_without_one_for_training_are_named():
    pictures("val/cat/0.png", "test/cat/0.png")
    with pytest.raises(ppa.InputError, match="test and val, which would be mixed"):
        ppa.init("set")


@pytest.mark.parametrize("place", ["set", "set/train.txt"])
@pytest.mark.parametrize("line", ["{} {}", "{}, {}", "{}\t{}", "{1},{0}", "/{};{}\r"])
def test_a_text_manifest_gives_its_files_and_labels(place, line):
    pictures(*(files := ["images/a b.png", "images/c.png", "images/d.png"]), "images/e.png")
    write("set/train.txt", "".join(line.format(it, n % 2) + "\n" for n, it in enumerate(files)))
    write("set/val.txt", line.format("images/e.png", 0))
    write("set/classes.txt", "cat\ndog\n")
    assert started(place) == (files, ["0", "1", "0"])
    assert only_batch(ppa.load("pipeline.yaml"))["image"].shape == (3, 3, 224, 224)


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("list.txt", "a.png\nb.png\n", []),
        ("train.lst", "a.png cat\nb.png dog\n", ["cat", "dog"]),
        ("train.txt", "file label\na.png cat\nb.png dog\n", ["cat", "dog"]),
        ("captions.txt", "a.png A dog, fast asleep\nb.png Two cats on a red mat\n", []),
        ("labels.csv", "a.png,0\nb.png,1\n", ["0", "1"]),
        ("scores.csv", "file,target\na.png,0.5\nb.png,1\n", []),
        ("pandas.csv", "0,1\na.png,0\nb.png,1\n", []),
        ("list.json", '[{"f": "a.png", "class": "x"}, {"f": "b.png", "class": "y"}]', ["x", "y"]),
    ],
)
def test_a_manifest_loses_no_row_with_or_without_a_header(name, content, labels):
    pictures("a.png", "b.png", "unlisted.png")
    assert started(write(f"set/{name}", content)) == (["a.png", "b.png"], labels)


@pytest.mark.parametrize(
    "content",
    [
        "good,1\nbad,0\nfine,1\n",
        "pos,good\nneg,bad\npos,fine\n",
        "What a fine day it is\nNo\nYes\n",
    ],
)
def test_a_table_of_text_without_a_header_loses_no_row(content):
    listing = ppa.init(write("t.csv", content))
    assert len(listing) == 3
    assert "no header row" in listing.notes[0]


@pytest.mark.parametrize("manifest", ["train.csv", "lists/train.csv", "train/labels.csv"])
def test_the_folder_that_a_manifests_names_are_relative_to_is_found(manifest):
    pictures("train/0.png", "train/1.png", "val/0.png", "val/1.png", "test/0.png")
    folder = "train/" if manifest.startswith("lists") else ""
    for part in ("train", "val"):
        rows = f"file,label\n{folder}0.png,cat\n{folder}1.png,dog\n"
        write("set/" + manifest.replace("train", part), rows)
    assert started() == (["train/0.png", "train/1.png"], ["cat", "dog"])


def test_lists_that_divide_one_folder_are_followed_or_else_named():
    pictures("images/cat/0.png", "images/cat/1.png", "images/dog/0.png")
    write("set/meta/test.txt", "cat/1.png\n")
    write("set/meta/train.txt", "cat/0\ndog/0\n")
    with pytest.raises(ppa.InputError, match=r"meta/train\.txt seems to say which files"):
        ppa.init("set")
    write("set/meta/train.txt", "cat/0.png\ndog/0.png\n")
    assert started() == (["images/cat/0.png", "images/dog/0.png"], [])


def test_a_text_file_with_columns_has_a_sample_in_each_line():
    for part in ("train", "test"):
        write(f"set/{part}.txt", "a good film\t1\ndull\t0\nfine\t1\n")
    assert started() == ([f"train.txt#{row}" for row in (1, 2, 3)], ["1", "0", "1"])


def test_listed_files_that_no_stage_decodes_are_not_taken_for_text():
    write("set/a.pt", b"PK")
    assert started(write("set/train.txt", "a.pt 1\n")) == (["a.pt"], ["1"])
    assert not ppa.load("pipeline.yaml").stages


def test_a_manifest_whose_files_are_missing_is_no_text_sample():
    with pytest.raises(ppa.InputError, match=r"a\.png, does not exist.*root"):
        ppa.init(write("train.txt", "a.png 0\nb.png 1\n"))


def test_a_hugging_face_dataset_gives_its_images_and_class_names():
    names = b'{"info": {"features": {"label": {"names": ["cat", "dog"]}}}}'
    images = [{"bytes": encoded(pixels(n, 8, 8)), "path": None} for n in range(2)]
    table = pa.table({"id": ["x" * 9999] * 2, "img": images, "label": [1, 0]})
    os.makedirs("set/data")
    for part in ("train", "test"):
        saved = table.replace_schema_metadata({"huggingface": names})
        parquet.write_table(saved, f"set/data/{part}-0.parquet")
    assert started()[1] == ["dog", "cat"]
    assert only_batch(ppa.load("pipeline.yaml"))["image"].shape == (2, 3, 224, 224)


def test_a_spec_that_could_not_be_written_does_not_block_the_next_try():
    pictures("cat/0.png")
    done = run_ppa(
        "init", "set", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
    )
    assert "pipeline.yaml can't be written" in done.stderr
    assert len(ppa.init("set")) == 1
    written = Path("pipeline.yaml").read_text()
    with pytest.raises(ppa.InputError, match="File exists"):
        ppa.init("set")
    assert Path("pipeline.yaml").read_text() == written
