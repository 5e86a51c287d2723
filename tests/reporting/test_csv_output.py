"""A query's result as CSV."""

import csv
import io

import pyarrow as pa

from ppa.reporting.tables import write_csv


def test_a_querys_text_stays_in_its_cell_of_a_csv():
    names = ["a\r=1+1", "b\nc", 'd,"e', "f\r\n"]
    write_csv(file := io.StringIO(newline=""), pa.table({"name": names}))
    file.seek(0)
    assert list(csv.reader(file)) == [[name] for name in ["name", *names]]
