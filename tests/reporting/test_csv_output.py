"""A query's result as CSV, and as JSON where that differs."""

import csv
import io
import json

import pyarrow as pa

from ppa.reporting.tables import print_result, write_csv


def test_a_querys_text_stays_in_its_cell_of_a_csv():
    names = ["a\r=1+1", "b\nc", 'd,"e', "f\r\n"]
    write_csv(file := io.StringIO(newline=""), pa.table({"name": names}))
    file.seek(0)
    assert list(csv.reader(file)) == [[name] for name in ["name", *names]]


def test_no_column_is_lost_to_another_of_its_name(capsys):
    result = pa.table([[1], [2], [3], [4]], names=["a", "a", "a_1", "a"])
    print_result(result, "csv")
    assert capsys.readouterr().out == "a,a,a_1,a\n1,2,3,4\n"
    print_result(result, "json")
    assert json.loads(capsys.readouterr().out) == [{"a": 1, "a_2": 2, "a_1": 3, "a_3": 4}]
