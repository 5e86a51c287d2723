"""JSON Lines and JSON arrays as tables."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from conftest import only_batch, same
from table_files import on_table, one_connection, read, write  # noqa: F401

ROWS = [{"text": "one", "label": "cat"}, {"label": "dog", "text": "twö"}]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


SAVED = {
    "t.jsonl": lines(ROWS),
    "t.ndjson": lines(ROWS, ensure_ascii=False).replace("\n", "\r\n\r\n"),
    "lines.json": "\ufeff" + lines(ROWS).rstrip(),
    "array.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": lines(ROWS, indent=2),
    "t.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "t.JSON.GZ": gzip.compress(json.dumps(ROWS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_json_gives_the_same_however_it_was_saved(name):
    got = read(write(name, SAVED[name]), labels="label")
    assert got == {"text": ["one", "twö"], "label": ["cat", "dog"]}


@pytest.mark.parametrize(
    "others",
    [
        [[[0, 3, "ANIMAL"]], [[4, 7, "PLACE"]]],
        [{"title": "Emma"}, {"title": 1984}],
        [float("nan"), float("-inf")],
        [10**40, "\ud83d"],
        [{"a": 1}, [1]],
    ],
)
def test_a_column_that_is_not_used_does_not_matter(others):
    rows = [row | {"other": other} for row, other in zip(ROWS, others, strict=True)]
    assert read(write("t.jsonl", lines(rows))) == {"text": ["one", "twö"]}


def test_a_line_may_be_longer_than_the_parsers_buffer():
    texts = ["word " * 8_000_000, "b"]
    assert read(write("t.jsonl", lines({"text": it} for it in texts)))["text"] == texts


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-01", "2024-01-01T10:00:00Z"],
        ["007", "null", "", None],
        [2**63 - 1, None, -(2**63)],
        [2**64 - 1, 1],
        [10**30, 1],
        [2**53 + 1, 0.5],
        [1, "1", True],
        [{"a": 1}, {"b": [1, "x"]}],
        ["half \ud83d", "whole \U0001f600", "\\ud83d", "nul \0"],
    ],
)
def test_values_come_back_as_they_were_saved_also_from_a_store(values):
    path = write("t.jsonl", lines({"text": "a", "x": value} for value in values))
    assert read(path, extras=["x"])["x"] == values
    pipeline = on_table(path, ["decode_text"], extras=["x"])
    store = ppa.build(pipeline, "store", split="decode_text", workers=1, quiet=True)
    assert same(only_batch(pipeline, store), only_batch(pipeline))


def plain(value):
    """An array of floats has NaN where JSON has null."""
    if isinstance(value, np.ndarray):
        return [None if number != number else number for number in value.tolist()]
    return value.item() if isinstance(value, np.generic) else value


SCALARS = [st.integers(), st.floats(allow_nan=False), st.text(max_size=4), st.booleans(), st.none()]
VALUES = st.recursive(
    st.one_of(SCALARS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@pytest.mark.usefixtures("one_connection")
@settings(max_examples=150)
@given(
    st.lists(VALUES, min_size=1, max_size=3), st.sampled_from(["x", "a/b", "~0", "$.x", "0", "*"])
)
def test_whatever_json_holds_comes_back(values, name):
    path = write("t.jsonl", lines({name: value} for value in values))
    assert list(map(plain, read(path, column=name, paths=[])["text"])) == values


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', r"t\.jsonl:3: .*not valid"),
        ("t.jsonl", '{"text": "a"}\n{"text": "b', r"t\.jsonl:2: .*not valid JSON"),
        ("t.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', r"t\.jsonl:2: .*not valid"),
        ("t.jsonl", '{"text": "a"}\nnull\n', r"t\.jsonl:2: this is no JSON object"),
        ("t.jsonl", '{"text": "a", "text": "b"}\n', 'row 1 has "text" twice'),
        ("t.json", '[{"text": "a"}, {"text": "b"}', r"t\.json:1: .*not valid JSON"),
        ("t.json", '[{"text": "a"}]\n[{"text": "b"}]\n', r"t\.json:\d: "),
        ("t.json", '{"text": {"0": "a", "1": "b"}}', "is one object, and not one for each row"),
    ],
)
def test_bad_json_is_refused_with_its_line(name, content, message):
    with pytest.raises(ppa.InputError, match=message):
        read(write(name, content))


def test_a_row_without_a_label_is_named():
    with pytest.raises(ppa.InputError, match='row 2 has no "label"'):
        read(write("t.jsonl", lines([ROWS[0], {"text": "b"}])), labels="label")
