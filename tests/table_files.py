"""Writing tables, and reading them back as a source."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as parquet
import pytest

import ppa
from ppa.sources.catalog import iter_strings
from ppa.sources.dispatch import list_source
from ppa.sources.tables.text import _SETTINGS, DuckDbParser


def write(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def on_table(path, stages=(), **options):
    return ppa.Pipeline(source=ppa.Table(path=path, **{"field": "text", **options}), stages=stages)


def read(path, **options):
    """Each field's values in the table's order, with `label` as the classes' names."""
    listing = list_source(on_table(path, **options))
    fields = listing.records.read(np.arange(len(listing))) if listing.records else {}
    fields |= {spans.field: list(iter_strings(spans.names)) for spans in listing.spans}
    if (labels := listing.catalog.labels) is not None:
        fields["label"] = [listing.catalog.classes[number] for number in labels]
    return fields


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "t.parquet": parquet.write_table,
    "t.feather": pyarrow.feather.write_feather,
    "t.arrow": write_stream,
}


def numbered_rows(count, first=0):
    numbers = range(first, first + count)
    return pa.table({"text": [f"row {n}" for n in numbers], "label": [n % 3 for n in numbers]})


@pytest.fixture
def one_connection(monkeypatch):
    """For tests that read many small tables, each of which would open DuckDB anew."""
    with duckdb.connect(config=dict(_SETTINGS)) as connection:
        monkeypatch.setattr(DuckDbParser, "_connection", connection)
        yield
