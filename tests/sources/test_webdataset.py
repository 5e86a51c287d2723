"""Photos with labels and captions in WebDataset shards."""

import pytest

import ppa
from conftest import only_batch
from source_checks import (
    FIXED,
    assert_gives_the_photos,
    assert_init_finds,
    assert_reads_the_same_from_s3,
    photo_rows,
)
from tar_files import write_tar


def write_shard(path, rows, mode="w"):
    members = {}
    for label, name, data in rows:
        number = b"%d\n" % ["cat", "dog", "émeu"].index(label)
        for ending, content in {"JPG": data, "cls": number, "txt": label.encode()}.items():
            members[name[:-3] + ending] = content
    write_tar(path, members, mode=mode)


@pytest.mark.slow
def test_webdataset_shards_are_read_in_place(tmp_path, s3):
    rows = photo_rows()
    (tmp_path / "tars").mkdir()
    write_shard("tars/part-00.tar", rows[:4])
    write_shard("tars/part-01.tar", rows[4:])
    assert_gives_the_photos(ppa.WebDataset(path="tars/part-{00..01}.tar", labels="cls"))
    stages = [*FIXED, {"decode_text": {"field": "txt"}}]
    captioned = ppa.Pipeline(source=ppa.WebDataset(path="tars", extras=["txt"]), stages=stages)
    assert only_batch(captioned)["txt"] == [label for label, _, _ in rows]
    assert_init_finds("tars", "webdataset")
    assert_reads_the_same_from_s3(s3, ppa.WebDataset(path="tars", labels="cls"))


def test_a_tar_that_is_misnamed_cut_or_missing_is_named(tmp_path):
    rows = photo_rows()
    write_shard("a.tar", rows, "w:gz")
    write_shard("b0.tar", rows)
    (tmp_path / "cut.tar").write_bytes((tmp_path / "b0.tar").read_bytes()[:4608])
    for path, message in (
        ("a.tar", "end its name in .tar.gz"),
        ("cut.tar", "not a whole"),
        ("b{0..1}.tar", "b1.tar does not exist"),
    ):
        with pytest.raises(ppa.InputError, match=message):
            ppa.check(ppa.Pipeline(source=ppa.WebDataset(path=path), stages=FIXED))
