"""Writing tables, and reading them back as a source."""

from pathlib import Path

import numpy as np

import ppa
from ppa.sources.catalog import iter_strings
from ppa.sources.dispatch import list_source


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
