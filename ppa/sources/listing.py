"""The result of listing a source: its samples, and where to read each of their fields."""

import abc
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from ppa.errors import BadValueError, ReadError
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.image_decoding import DecodeImage
from ppa.printable import Printable
from ppa.sources.catalog import Positions, SampleCatalog, iter_strings
from ppa.sources.content_stamps import ContentStamper, FileUse
from ppa.sources.file_hashes import Hashes, file_version, hash_text
from ppa.storage.locations import is_url
from ppa.storage.url import ObjectStatus, Url
from ppa.units import format_count

_PATHS_AT_ONCE = 4096
_SEPARATOR = "-"

FAULT_COLUMN = "ppa.fault"
"""Among the columns that are read, why each sample is bad, or None. It is no field."""


@dataclass(frozen=True)
class FileField:
    """A field whose value in each sample is a file, or a byte range of one."""

    field: str
    root: str
    names: pa.Array
    ranges: Positions | None = None
    """Each sample's offset and length. None means the whole file."""
    statuses: Positions | None = None
    """At a URL, each sample's object's size and tag, so that no server is asked again."""
    checks: Hashes | None = None
    """For ranges, what shows that each still is what was listed: a local `file_signature`, or
    at a URL, where asking would double the requests, a hash of the range's first bytes."""

    def listed(self, known: Mapping[str, ObjectStatus] | None = None) -> Self:
        """Fill in `statuses`, if the files are at a URL. `known` saves asking the server."""
        if not is_url(self.root):
            return self
        known = known or Url(self.root).statuses(list(dict.fromkeys(iter_strings(self.names))))
        if gone := next((name for name in iter_strings(self.names) if name not in known), None):
            raise ReadError(f"{self.root}/{gone} does not exist. Restore it.")
        statuses = np.array([known[name] for name in iter_strings(self.names)], np.int64)
        return replace(self, statuses=statuses)

    def take(self, positions: Positions) -> Self:
        columns = {"ranges": self.ranges, "statuses": self.statuses, "checks": self.checks}
        taken: dict[str, Any] = {k: it[positions] for k, it in columns.items() if it is not None}
        return replace(self, names=self.names.take(positions), **taken)

    def paths(self, positions: Positions) -> list[str]:
        names = map(os.fsdecode, self.names.take(positions).to_pylist())
        return [name if name[:1] == "/" else f"{self.root}/{name}" for name in names]

    def versions(self) -> Iterator[str]:
        if self.statuses is not None:
            return (f"{size} {tag}" for size, tag in self.statuses)
        version = functools.lru_cache(1)(file_version)
        return (version(os.path.join(self.root, name)) for name in iter_strings(self.names))


@dataclass(frozen=True)
class RecordReader(abc.ABC):
    """The base of readers for fields that are no plain bytes of files, such as table cells."""

    rows: Positions
    """For each sample, whatever finds its record."""

    def take(self, positions: Positions) -> Self:
        return replace(self, rows=self.rows[positions])

    @abc.abstractmethod
    def read(self, positions: Positions) -> dict[str, list[Any]]:
        """By field, these samples' values."""

    @abc.abstractmethod
    def versions(self) -> Iterator[str]:
        """For each sample, text that changes when its record may have."""

    def paths(self, positions: Positions) -> list[str]:
        """Each sample's file, if reading it reads one that is known."""
        return []

    def sizes(self) -> Positions | None:
        """Roughly each record's bytes, if that is known without reading it."""
        return None

    def named_files(self) -> Iterable[tuple[int, str]]:
        """The further files that records name, each with its sample's position."""
        return ()

    def groups(self) -> tuple[Positions, int] | None:
        """If records are read in groups: each one's, and how many groups may be open at once."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        """Without caches and open files, whose names start with an underscore."""
        return {name: value for name, value in vars(self).items() if name[0] != "_"}


@dataclass(frozen=True)
class AnnotationReader(abc.ABC):
    """The base of readers that fit annotations to a sample's files, once those have been read."""

    decoder: DecodeImage | None
    """The stage that decodes the images, unless a user's code does."""

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that it adds."""
        return ()

    @abc.abstractmethod
    def take(self, positions: Positions) -> Self: ...

    @abc.abstractmethod
    def sample(self, position: int, files: Mapping[str, EncodedBytes]) -> dict[str, Any]:
        """One sample's annotations. Raises `BadValueError` if they do not fit its files."""

    @abc.abstractmethod
    def versions(self) -> Iterator[str]:
        """For each sample, text that changes when its own annotations do."""

    def read(self, positions: Positions, files: Mapping[str, Any]) -> dict[str, list[Any]]:
        """By field, these samples' values, given the columns of their files; and `FAULT_COLUMN`."""
        columns: dict[str, list[Any]] = {name: [] for name in (*self.fields, FAULT_COLUMN)}
        for place, position in enumerate(positions.tolist()):
            try:
                values = self.sample(position, {name: it[place] for name, it in files.items()})
            except BadValueError as error:
                values = {FAULT_COLUMN: str(error)}
            for name, column in columns.items():
                column.append(values.get(name))
        return columns


@dataclass(frozen=True)
class SourceListing(Printable):
    """A source's samples, with the means to read them and to tell whether they have changed."""

    catalog: SampleCatalog
    root: str
    """What the keys are relative to."""
    spans: tuple[FileField, ...] = ()
    records: RecordReader | None = None
    notes: tuple[str, ...] = ()
    """What was passed over, for the user to confirm."""
    taken: Positions | None = None
    """For a part of a source, its samples' positions in the whole."""
    by_content: bool = False
    """Whether stamps cover the contents of files. Those of a store of format 1 do not."""
    annotations: AnnotationReader | None = None
    annotation_files: pa.Array | None = None
    """For a whole source, the files and folders whose change may change an annotation."""

    def __len__(self) -> int:
        return len(self.catalog)

    @property
    def is_remote(self) -> bool:
        return any(is_url(path) for path in self.paths(np.arange(1)))

    @property
    def _field_sources(self) -> list[FileField | RecordReader]:
        return [*self.spans, *filter(None, [self.records])]

    def take(self, positions: Positions) -> "SourceListing":
        return replace(
            self,
            catalog=self.catalog.take(positions),
            spans=tuple(spans.take(positions) for spans in self.spans),
            records=self.records and self.records.take(positions),
            annotations=self.annotations and self.annotations.take(positions),
            annotation_files=None,
            taken=positions if self.taken is None else self.taken[positions],
        )

    def paths(self, positions: Positions) -> list[str]:
        """The files that these samples are read from."""
        found = (path for fields in self._field_sources for path in fields.paths(positions))
        return list(dict.fromkeys(found))

    def annotation_paths(self) -> Iterator[str]:
        return iter(()) if self.annotation_files is None else iter_strings(self.annotation_files)

    def stamped_for(self, digest: str | None) -> "SourceListing":
        """Use the kind of stamps that the store of this digest has. None is for a new store."""
        by_content = digest is None or _SEPARATOR in digest
        return self if by_content == self.by_content else replace(self, by_content=by_content)

    def _uses(self) -> Iterator[FileUse]:
        for role, fields in enumerate(self._field_sources):
            if len(first := fields.paths(np.arange(1))) == 0 or is_url(first[0]):
                continue  # an object's tag, which is in its version, says enough
            pieces = np.array_split(np.arange(len(self)), len(self) // _PATHS_AT_ONCE + 1)
            paths, start = (path for piece in pieces for path in fields.paths(piece)), 0
            for path, run in itertools.groupby(paths):
                yield FileUse(path, start, start := start + sum(1 for _ in run), role)
        roles = Counter[int]()
        for position, path in self._named_files:
            roles[position] += 1
            yield FileUse(path, position, position + 1, len(self._field_sources) + roles[position])

    @functools.cached_property
    def _named_files(self) -> list[tuple[int, str]]:
        return list(self.records.named_files()) if self.records else []

    @functools.cached_property
    def _stamper(self) -> ContentStamper:
        return ContentStamper(self._uses, len(self))

    @functools.cached_property
    def _version_stamps(self) -> Hashes:
        versions = [fields.versions() for fields in self._field_sources]
        if annotations := self.annotations:
            # Whether they fit an image depends on how that is turned, even if it is stored encoded.
            exif = annotations.decoder.exif if annotations.decoder else ""
            versions.append(f"{exif} {version}" for version in annotations.versions())
        samples = zip(iter_strings(self.catalog.keys), *versions, strict=True)
        return np.fromiter((hash_text("\0".join(parts)) for parts in samples), np.uint64, len(self))

    @functools.cached_property
    def stamps(self) -> Hashes:
        """For each sample, a hash of its key and of its files' sizes and times of change.

        With `by_content`, also of what `ContentStamper` reads of them.
        """
        versions = self._version_stamps
        return versions + self._stamper.hashes if self.by_content else versions

    def _digest_of(self, stamps: Hashes) -> str:
        digest = xxhash.xxh3_64(ascii(self.catalog.classes).encode())
        digest.update(stamps.data)
        if self.catalog.labels is not None:
            digest.update(self.catalog.labels.astype("<i8").data)
        return digest.hexdigest()

    def digest(self) -> str:
        """A digest of all stamps and labels, which a store records for `has_digest`."""
        versions = self._digest_of(self._version_stamps)
        if not self.by_content:
            return versions
        return _SEPARATOR.join((versions, self._stamper.inodes, self._digest_of(self.stamps)))

    def has_digest(self, digest: str) -> bool:
        """Whether no sample has been added, removed, changed, moved or labelled otherwise.

        No file is read if all are the very ones that were there, and nothing has written to them.
        """
        versions, _, rest = digest.partition(_SEPARATOR)
        inodes, _, contents = rest.partition(_SEPARATOR)
        if versions != self._digest_of(self._version_stamps):
            return False
        if not rest or inodes == self._stamper.inodes:
            return True
        return contents == self._digest_of(self._version_stamps + self._stamper.hashes)


def ignored_note(count: int, what: str, why: str, example: str) -> tuple[str, ...]:
    """The note for `count` files or members that were passed over, or none if there are none."""
    return (f"Ignored {format_count(count, what)}{why}, such as {example}.",) if count else ()
