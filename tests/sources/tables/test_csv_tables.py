"""CSV, TSV and text manifests: every row once and as it was saved, or an error with its line."""

import bz2
import csv
import gzip
import io
import math

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppa
from table_files import on_table, one_connection, read, write  # noqa: F401

CLEAN = 'text,label,n\none,cat,1\n"two, too",dog,2\ncafé,cat,3\n'
EXPECTED = {"text": ["one", "two, too", "café"], "n": [1, 2, 3], "label": ["cat", "dog", "cat"]}
SAVED = {
    "clean.csv": CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "mixed ends.csv": CLEAN.replace("\n", "\r\n", 2),
    "no last end.csv": CLEAN.rstrip(),
    "bom.csv": "\ufeff" + CLEAN,
    "utf16.csv": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "big-endian utf16.csv": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf16.csv.gz": gzip.compress(CLEAN.encode("utf-16")),
    "title.csv": "Pets, 2024\n\n" + CLEAN,
    "blank rows.csv": "\n" + CLEAN.replace("1\n", "1\n\n,,\n  \n") + "\n\n",
    "capitals.CSV": CLEAN.replace("text,label,n", " Text,LABEL ,N"),
    "spaced.csv": 'text, label, n\none, cat, 1\n"two, too", dog, 2\ncafé, "cat", 3\n',
    "trailing commas.csv": CLEAN.replace("1\n", "1,,\n"),
    "joined.csv": CLEAN.replace("café", "\ufefftext,label,n\ncafé"),
    "semicolons.csv": "text;label;n\none;cat;1\ntwo, too;dog;2\ncafé;cat;3\n",
    "excel.csv": "sep=|\ntext|label|n\none|cat|1\ntwo, too|dog|2\ncafé|cat|3\n",
    "tabs.tsv": "text\tlabel\tn\none\tcat\t1\ntwo, too\tdog\t2\ncafé\tcat\t3\n",
    "unused.csv": ',text,x,x,label,n\n0,one,1.500,?,cat,1\n1,"two, too",5" nail,,dog,2\n'
    "2,café,\0,2024-13-45,cat,3\n",
    "[glob] it's.csv": CLEAN,
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "members.csv.gz": gzip.compress(CLEAN[:23].encode()) + gzip.compress(CLEAN[23:].encode()),
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
    "packed.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_same_however_it_was_saved(name):
    assert read(write(name, SAVED[name]), labels="label", extras=["n"]) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_table_that_is_not_utf8_needs_its_encoding(encoding):
    path = write("t.csv", CLEAN.encode(encoding))
    with pytest.raises(ppa.InputError, match=r'not UTF-8.*encoding="cp1252"'):
        read(path)
    assert read(path, labels="label", extras=["n"], encoding=encoding) == EXPECTED


def test_a_mark_of_utf16_overrules_the_encoding():
    path = write("t.csv", CLEAN.encode("utf-16"))
    assert read(path, labels="label", extras=["n"], encoding="cp1252") == EXPECTED


def test_a_title_and_a_repeated_header_are_mentioned():
    path = write("t.csv", "Pets\n" + CLEAN + CLEAN)
    check = ppa.check(on_table(path))
    assert check.source_samples == 6
    assert ["title above line 2" in check.notes[0], "1 more header" in check.notes[1]] == [True] * 2


def test_text_stays_text():
    texts = ["007", "2024-01-01", "NA", "null", "true", "#tag", "'tis", "dogs'", " in ", "a\\", ""]
    path = write("t.csv", "n,text\n" + "".join(f"1,{text}\n" for text in texts))
    assert read(path)["text"] == texts


def test_a_long_cell_and_the_line_breaks_in_one_are_kept():
    texts = ["word " * 1_000_000, "a\r\nb\n\nc\rd"]
    path = write("t.csv", "text,n\r\n" + "".join(f'"{text}",1\r\n' for text in texts))
    assert read(path)["text"] == texts


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2"], [1, -2]),
        (["1234567890123456789", "1"], [1234567890123456789, 1]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["1.5", "2", "1e3"], [1.5, 2.0, 1000.0]),
        (["3", "1.125"], [3.0, 1.125]),
        (["3.000", "1.500"], [3.0, 1.5]),
        (["1234567890123456789", ""], None),
        (["1234567890123456789", "0.5"], None),
        (["123456789012345678901234", "1"], None),
        (["007", "8"], None),
        (["+441632960000", "1"], None),
        (["12e4567", "1"], None),
        (["0x1F", "1"], None),
        (["2024-01-01", "2024-01-02"], None),
        (["n/a", "1"], None),
    ],
)
def test_an_extra_becomes_numbers_only_if_that_loses_nothing(cells, expected):
    path = write("t.csv", "text,n\n" + "".join(f"a,{cell}\n" for cell in cells))
    got, expected = read(path, extras=["n"])["n"], expected or cells
    assert got == expected
    assert [isinstance(it, float) for it in got] == [isinstance(it, float) for it in expected]


@pytest.mark.parametrize(
    ("cell", "is_noted"), [("1,500", True), ("1\xa0500", True), ("n/a", True), ("007", False)]
)
def test_the_cell_that_keeps_a_column_of_numbers_as_text_is_named(cell, is_noted):
    path = write("t.csv", f'text,n\na,1\nb,"{cell}"\nc,3\n')
    notes = ppa.check(on_table(path, extras=["n"])).notes
    assert any(f'"n" stays text, since row 2 has {cell!a}' in it for it in notes) == is_noted


def test_a_blank_among_numbers_is_nan():
    first, second = read(write("t.csv", "text,n\na,3\nb,\n"), extras=["n"])["n"]
    assert first == 3
    assert math.isnan(second)


def test_all_files_together_decide_a_columns_type():
    write("set/a.csv", "text,zip\na,10115\n")
    write("set/b.csv", "zip,text\n01067,b\n")
    assert read("set", extras=["zip"]) == {"text": ["a", "b"], "zip": ["10115", "01067"]}


def test_a_point_that_may_set_off_thousands_needs_the_decimal_mark():
    path = write("t.csv", "text;n;kg\na;3;18,5\nb;1.500;9,75\n")
    assert read(path, extras=["kg"])["kg"] == [18.5, 9.75]
    with pytest.raises(ppa.InputError, match=r"1\.500 in row 2, which may mean 1500.*decimal"):
        read(path, extras=["n"])
    assert read(path, extras=["n"], decimal=",")["n"] == [3, 1500]
    assert read(path, extras=["n", "kg"])["n"] == [3, 1500]
    places = write("places.csv", "text;lat;kg\na;48.137;18,5\nb;52.521;9,75\n")
    with pytest.raises(ppa.InputError, match=r"48\.137 in row 1"):
        read(places, extras=["lat", "kg"])
    assert read(path, extras=["n"], decimal=".")["n"] == [3.0, 1.5]


@pytest.mark.parametrize(("cell", "extras"), [("1.500", ["n"]), ("1.234", ["n", "kg"])])
def test_a_point_is_in_doubt_between_tabs_too(cell, extras):
    path = write("t.tsv", f"text\tn\tkg\na\t3\t18,5\nb\t{cell}\t9,75\n")
    with pytest.raises(ppa.InputError, match="which may mean"):
        read(path, extras=extras)
    got = read(path, extras=["n", "kg"], decimal=",")
    assert (got["n"], got["kg"]) == ([3, int(cell.replace(".", ""))], [18.5, 9.75])


def with_stray_marks(separator):
    texts = [f"sentence {n}" for n in range(200)]
    texts[70], texts[150] = '"It was a dark night', 'the screen is 15"'
    rows = ["text", *texts]
    return texts, "".join(f"{it}{separator}{'1' if n else 'n'}\n" for n, it in enumerate(rows))


@pytest.mark.parametrize("separator", ",;\t")
def test_stray_quotation_marks_join_no_rows(separator):
    texts, content = with_stray_marks(separator)
    with pytest.raises(ppa.InputError, match=r"t\.csv:72: .* to line 152.*quoted=False"):
        read(write("t.csv", content))
    assert read("t.csv", quoted=False)["text"] == texts
    assert len(read("t.csv", quoted=True)["text"]) == 120


def test_stray_marks_in_neighbouring_rows_are_noticed_among_quoted_cells():
    with pytest.raises(ppa.InputError, match=r"t\.csv:3: .* to line 4"):
        read(write("t.csv", 'text,n\n"a, b",x\n"It was,y\nonly 15",x\nc,y\n'))


def test_a_letter_with_a_comma_in_each_line_is_one_cell_among_other_letters():
    texts = ["Dear Ann,\nyes, thanks\nand, of course\nBob", "Dear Bob\n\nNo\nAnn"]
    path = write("t.csv", "text,label\n" + "".join(f'"{text}",ham\n' for text in texts))
    assert read(path)["text"] == texts


def test_quotation_marks_in_a_tsv_without_quoting_are_text():
    texts = ['"Yes"', '"No," she said', 'a 5" nail', '"open']
    path = write("t.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(path)["text"] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,n\na,1\n"open,2\nb,3\n', r"t\.csv:3: a quotation mark opens"),
        ('text,n\n"x\ny",1\na, b,2\n', r"t\.csv:4: this row has 3 cells"),
        ("a,1\nb,2\n", r'"text".*no header row.*header=\['),
        ("a,1\nb,2\ntext,n\nc,3\n", r"t\.csv:1: this looks like a sample"),
        ("text,text\na,b\n", '2 columns called "text"'),
        ("text,n\n", "has no rows"),
        ("\n\n", "empty"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused_with_the_cause(content, message):
    with pytest.raises(ppa.InputError, match=message):
        read(write("t.csv", content))


def test_an_archive_that_is_cut_short_is_refused():
    whole = gzip.compress(("text\n" + "".join(f"row {n}\n" for n in range(5000))).encode())
    for end in (len(whole) // 2, -4):
        with pytest.raises(ppa.InputError, match=r"t\.csv\.gz is damaged"):
            read(write("t.csv.gz", whole[:end]))


@pytest.mark.parametrize("gap", [",", ", ", " ", "  ", "\t", ";"])
def test_a_spec_names_the_columns_of_a_manifest_without_a_header(gap):
    files = [write("my a.png", ""), write("b.png", "")]
    path = write("train.txt", f"my a.png{gap}cat\n\nb.png{gap}dog\n")
    got = read(path, header=["file", "kind"], column="file", labels="kind")
    assert got == {"text": files, "label": ["cat", "dog"]}


def test_a_header_that_fits_no_row_and_a_sample_named_as_a_column_are_refused():
    with pytest.raises(ppa.InputError, match="header names 2 columns, and the rows have fewer"):
        read(write("t.txt", "new york 1\nparis 2\n"), header=["text", "n"])
    with pytest.raises(ppa.InputError, match=r'"a\.png" is a sample'):
        read(write("t.csv", "a.png,0\nb.png,1\n"), column="a.png")


def test_paths_that_start_with_a_slash_are_found_below_the_root():
    write("set/images/a.png", "")
    path = write("lists/t.csv", "text\n/images/a.png\n")
    assert read(path, root="set") == {"text": ["images/a.png"]}


CELLS = st.text(st.sampled_from(list("ab1 ,;\t|\"'\\#\r\né")), max_size=8)
ROWS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6)


def assert_reads_or_asks(path, texts, quoted):
    """Where the file alone leaves the quoting open, saying it must give the rows."""
    try:
        got = read(path, extras=["n"])
    except ppa.InputError as error:
        if "quoted=" not in str(error):
            raise
        got = read(path, extras=["n"], quoted=quoted)
    assert got == {"text": texts, "n": list(range(len(texts)))}


@pytest.mark.usefixtures("one_connection")
@settings(max_examples=150)
@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_whatever_pythons_csv_writes_comes_back(rows, separator, quoting):
    writer = csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerows([("text", "n", "unused"), *((a, n, b) for n, (a, b) in enumerate(rows))])
    assert_reads_or_asks(write("t.csv", file.getvalue()), [row[0] for row in rows], quoted=True)


@pytest.mark.usefixtures("one_connection")
@settings(max_examples=150)
@given(st.lists(st.text(st.sampled_from(list('ab "')), max_size=6), min_size=1, max_size=8))
def test_a_tsv_without_quoting_keeps_all_its_rows(texts):
    texts = [*texts, 'a 5" nail']
    path = write("t.tsv", "text\tn\n" + "".join(f"{it}\t{n}\n" for n, it in enumerate(texts)))
    assert_reads_or_asks(path, texts, quoted=False)
