"""Finding the table files that a `table` source's path stands for."""

import os
from typing import NamedTuple

from ppa.errors import InputError
from ppa.sources.listing import ignored_note
from ppa.sources.paths.search import FileSearch, find_containers, pattern_of
from ppa.sources.tables.table_file import format_of
from ppa.sources.tables.text import COMPRESSIONS, uncompressed_name

_METADATA = (
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "metadata.json",
    "manifest.json",
    "config.json",
)


class FoundTables(NamedTuple):
    """The names of a source's table files, and notes on those that were passed over."""

    names: list[str]
    notes: tuple[str, ...] = ()


def _with_compressions(*endings: str) -> tuple[str, ...]:
    return tuple(ending + compression for ending in endings for compression in ("", *COMPRESSIONS))


_COLUMNAR_ENDINGS = (".parquet", ".arrow", ".feather")
SURE_ENDINGS = _with_compressions(".csv", ".tsv", ".jsonl", ".ndjson") + _COLUMNAR_ENDINGS
JSON_ENDINGS, TEXT_ENDINGS = _with_compressions(".json"), _with_compressions(".txt")
"""Files with these endings are often no tables, so beside others they are not taken for any."""


def is_metadata(name: str) -> bool:
    """Whether it is what Hugging Face and others leave beside a dataset."""
    base = os.path.basename(name).lower()
    return base in _METADATA or (base.startswith("cache-") and base.endswith(".arrow"))


def find_tables(path: str) -> FoundTables:
    """The files of one format that a folder, a glob or a file's name stands for."""
    known = SURE_ENDINGS + JSON_ENDINGS + TEXT_ENDINGS
    is_named = bool(pattern_of(path))
    every = list(FileSearch(path, lambda name: is_named or name.lower().endswith(known)))
    every = [name for name in every if not is_metadata(name)] or every
    sure = [name for name in every if name.lower().endswith(SURE_ENDINGS)]
    maybe = [name for name in every if name.lower().endswith(JSON_ENDINGS)]
    if not sure and len(every) == 1 and is_named and not maybe:
        return FoundTables(every)  # a file that is named is a table, whatever its ending
    endings = SURE_ENDINGS if sure else JSON_ENDINGS if maybe else SURE_ENDINGS + TEXT_ENDINGS
    if maybe and all(format_of(name) == "JSON" for name in sure):
        endings = SURE_ENDINGS + JSON_ENDINGS
    listed = set(every)
    names = find_containers(path, endings, listed.__contains__)
    if len(kinds := {format_of(name) for name in names}) > 1:
        raise InputError(
            f"{path} holds tables of several kinds ({', '.join(sorted(kinds))}). "
            "Name one file, or a glob."
        )
    # An archive beside the file that was unpacked from it would give every row twice.
    taken = [it for it in names if (plain := uncompressed_name(it)) == it or plain not in listed]
    left = sorted({*sure, *maybe} - set(taken))
    return FoundTables(taken, ignored_note(len(left), "file", "", "".join(left[:1])))
