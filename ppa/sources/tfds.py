"""The `tfds` source: a dataset that tensorflow-datasets has prepared, read without TensorFlow."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.errors import Error, InputError, ReadError, import_extra, unknown_name_text
from ppa.pipeline.sources import Tfds
from ppa.sources.catalog import Positions, SampleCatalog
from ppa.sources.file_hashes import changed_error, file_signature, file_version
from ppa.sources.listing import RecordReader, SourceListing
from ppa.sources.paths.search import FileSearch, root_of
from ppa.sources.tfrecord import read_record, scan_records
from ppa.storage.locations import is_url, storage_path
from ppa.storage.url import Url
from ppa.units import format_count

INFO_FILE = "dataset_info.json"
_OPEN_READERS = 64


def import_tfds() -> Any:
    tfds = import_extra("tensorflow_datasets", "tfds")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or it asks Google about the dataset
    return tfds


def find_dataset_folder(path: str) -> str:
    """The folder of the one dataset at or below `path`."""
    found = FileSearch(path, lambda name: os.path.basename(name) == INFO_FILE)
    folders = [os.path.dirname(f"{root_of(path)}/{name}") for name in found]
    if len(folders) != 1:
        holds = f"several datasets ({', '.join(folders[:5])})" if folders else f"no {INFO_FILE}"
        raise InputError(
            f"{path} holds {holds}. Name one, such as ~/tensorflow_datasets/beans/0.1.0."
        )
    return folders[0]


def read_dataset_info(folder: str) -> Any:
    tfds = import_tfds()
    if is_url(folder):  # from a copy of its descriptions, so that the library opens no URL
        with tempfile.TemporaryDirectory(prefix="ppa-") as copy:
            for name in Url(folder).find():
                if "/" not in name and name.endswith((".json", ".txt")):
                    Path(copy, name).write_bytes((Url(folder) / name).read_bytes())
            return read_dataset_info(copy)
    try:
        return tfds.builder_from_directory(folder).info
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{folder} is not a prepared dataset ({error}). Prepare it again."
        ) from None


def _open_array_record(path: str) -> Any:
    kind = import_extra("array_record.python.array_record_module", "tfds").ArrayRecordReader
    return kind(path, "readahead_buffer_size:0,max_parallelism:0")


def _index_records(path: str, kind: str, count: int) -> NDArray[np.uint64]:
    """For each of a file's records, the last three columns of `TfdsReader.rows`."""
    rows: NDArray[Any]
    if kind == "tfrecord":
        rows = np.fromiter(scan_records(path), np.dtype((np.uint64, 3)))
    else:
        listed, reader = file_signature(path), _open_array_record(path)
        if not reader.ok():
            raise ReadError(f"{path} ends early, or is damaged. Prepare the dataset again.")
        rows = np.zeros((reader.num_records(), 3), np.uint64)
        rows[:, 0], rows[:, 2] = np.arange(len(rows)), listed
        reader.close()
    if len(rows) != count:
        raise ReadError(
            f"{path} holds {format_count(len(rows), 'record')}, and {INFO_FILE} says {count:,}. "
            "Prepare the dataset again."
        )
    return rows


@dataclass(frozen=True)
class TfdsReader(RecordReader):
    """Reads a prepared TFDS dataset's examples, and leaves their media encoded.

    `rows` has each sample's file, and then a TFRecord's offset, length and checksum, or an
    ArrayRecord's number, 0 and its `file_signature`.
    """

    kind: str
    folder: str
    files: list[str]
    features: dict[str, str]
    """By field."""

    @functools.cached_property
    def _parse(self) -> Callable[[bytes], dict[str, Any]]:
        tfds, features = import_tfds(), read_dataset_info(self.folder).features
        kinds, skip = tfds.features, tfds.decode.SkipDecoding
        media = (kinds.Image, kinds.Audio, kinds.Video)
        encoded = {name: skip() for name, it in features.items() if isinstance(it, media)}
        text = {name for name, it in features.items() if isinstance(it, kinds.Text)}

        def parse(record: bytes) -> dict[str, Any]:
            example = features.deserialize_example_np(record, decoders=encoded)
            return {
                field: example[name].decode() if name in text else example[name]
                for field, name in self.features.items()
            }

        return parse

    @functools.cached_property
    def _reader(self) -> Callable[[str, int, int], Any]:
        """Opens an ArrayRecord file once for each process and thread, as a reader has a cursor."""
        return functools.lru_cache(_OPEN_READERS)(lambda path, *_: _open_array_record(path))

    def _record(self, path: str, place: int, length: int, check: int) -> bytes:
        if self.kind == "tfrecord":
            return read_record(path, place, length, check)
        reader = self._reader(path, os.getpid(), threading.get_ident())
        reader.seek(place)
        record = bytes(reader.read())
        if file_signature(path) != check:
            raise changed_error(path)
        return record

    def read(self, positions: Positions) -> dict[str, list[Any]]:
        parse, rows = self._parse, self.rows[positions].view(np.uint64).tolist()

        def example_at(row: list[int]) -> dict[str, Any]:
            path = self.files[row[0]]
            try:
                return parse(self._record(path, *row[1:]))
            except Error:
                raise
            except Exception as error:  # protobuf, array_record and the system each have their own
                raise ReadError(f"{path} can't be read: {error}. Restore it.") from error

        examples = list(storage_path(self.folder).map_reads(example_at, rows, large=False))
        return {field: [example[field] for example in examples] for field in self.features}

    def paths(self, positions: Positions) -> list[str]:
        return [self.files[file] for file in self.rows[positions, 0]]

    def versions(self) -> Iterator[str]:
        version = functools.cache(file_version)
        return (version(self.files[file]) for file in self.rows[:, 0])


def list_tfds(source: Tfds) -> SourceListing:
    folder = find_dataset_folder(source.path)
    info = read_dataset_info(folder)
    if source.split not in list(info.splits):
        raise InputError(f"{folder}: {unknown_name_text('split', source.split, info.splits)}")
    kind = info.file_format.value if info.file_format else "tfrecord"
    if kind not in ("tfrecord", "array_record"):
        raise InputError(f"{folder} is stored as {kind}. Prepare it with file_format=array_record.")
    if kind == "array_record" and is_url(folder):
        raise InputError(
            f"{folder} is stored as ArrayRecord, whose library reads only files. Copy or mount "
            "it, or prepare it with file_format=tfrecord."
        )
    features = {source.field: source.column or source.field} | {e: e for e in source.extras}
    # As a field, since listing the labels would mean reading every record.
    features |= {"label": source.labels} if source.labels else {}
    for name in features.values():
        if name not in info.features:
            raise InputError(
                f"{folder}: {unknown_name_text('feature', name, info.features.keys())}"
            )

    shards = info.splits[source.split].file_instructions
    if not shards:
        raise InputError(f'{folder} has no samples in "{source.split}". Name another split.')
    files = [os.path.join(folder, os.path.basename(shard.filename)) for shard in shards]
    rows = []
    for number, (path, shard) in enumerate(zip(files, shards, strict=True)):
        records = _index_records(path, kind, shard.examples_in_shard).view(np.int64)
        rows.append(np.insert(records, 0, number, axis=1))
    names = map(os.path.basename, files)
    keys = (f"{name}#{n}" for name, part in zip(names, rows, strict=True) for n in range(len(part)))
    classes = getattr(info.features[source.labels], "names", ()) if source.labels else ()
    examples = TfdsReader(np.concatenate(rows), kind, folder, files, features)
    return SourceListing(SampleCatalog.of(keys, None, classes), folder, records=examples)
