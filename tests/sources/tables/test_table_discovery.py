"""Which tables a folder or a bucket stands for."""

import gzip
import os

import pyarrow.parquet as parquet
import pytest

import ppa
from table_files import numbered_rows, read, write


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("Train.csv", "DEV.csv"),
        ("trn.csv", "holdout.csv"),
        ("train/a.csv", "eval/a.csv"),
        ("data.csv", "test.csv"),
        ("reviews.csv", "reviews_validation.csv"),
    ],
)
def test_a_folder_with_a_held_out_table_is_refused(names):
    for name in names:
        write(f"set/{name}", "text\na\n")
    with pytest.raises(ppa.InputError, match="would be mixed"):
        read("set")


def test_a_folders_metadata_and_the_archive_of_a_table_add_no_rows():
    write("set/a.jsonl", '{"text": "a"}')
    write("set/a.jsonl.gz", gzip.compress(b'{"text": "a"}'))
    write("set/b.json", '[{"text": "b"}]')
    write("set/dataset_info.json", '{"features": {}}')
    write("set/README.txt", "Two rows")
    assert read("set") == {"text": ["a", "b"]}


def test_a_table_in_a_bucket_reads_as_a_local_one(s3):
    write("set/a/t.csv.gz", gzip.compress(b"text,label\nrow 0,0\nrow 1,1\n"))
    os.makedirs("set/b")
    parquet.write_table(numbered_rows(2), "set/b/t.parquet")
    url = s3.upload("set", "set")
    for folder in "ab":
        got = read(f"{url}/{folder}", labels="label")
        assert got == {"text": ["row 0", "row 1"], "label": ["0", "1"]}
