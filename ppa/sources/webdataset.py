"""The `webdataset` source: tar files whose members are read in place, by their offsets."""

import array
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from ppa.errors import InputError
from ppa.pipeline.sources import WebDataset
from ppa.sources.catalog import (
    Positions,
    SampleCatalog,
    deduplicate_keys,
    iter_strings,
    string_array,
)
from ppa.sources.file_hashes import CHECKED_BYTES, ListedFile
from ppa.sources.files import normalize_extensions
from ppa.sources.labels import encode_labels
from ppa.sources.listing import FileField, SourceListing, ignored_note
from ppa.sources.paths import held_out
from ppa.sources.paths.search import find_containers, mixed_parts_error, root_of
from ppa.sources.paths.walk import is_hidden_or_junk
from ppa.sources.spool import NeedsStoreError
from ppa.sources.tar import TarMember, TarReader
from ppa.storage.locations import Location, is_url, storage_path

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.lz4")
ENDINGS = (".tar", *_COMPRESSED)
_COMPRESSED_ENDING = re.compile(f"({'|'.join(map(re.escape, _COMPRESSED))})$", re.I)


class SampleMember(NamedTuple):
    """A tar member that belongs to a sample, with its first bytes if they were asked for."""

    member: TarMember
    start: bytes


SampleMembers = dict[str, SampleMember]
"""By ending."""
Endings = tuple[str, ...]


def iter_tar_samples(
    path: str,
    is_read: Callable[[str], bool] = lambda ending: False,
    passed_over: Callable[[str], object] = lambda name: None,
    copy: Path | None = None,
) -> Iterator[tuple[str, SampleMembers]]:
    """Each sample's name and members. An ending that comes again starts another sample.

    `is_read` picks the members whose first bytes are read, and `passed_over` is told of those
    that have no ending. `copy` is read in its place, if it has been unpacked.
    """
    stem, members = "", SampleMembers()
    with TarReader(str(copy or path), path) as tar:
        for member in tar.members():
            if any(map(is_hidden_or_junk, set(member.name.split("/")) - {".", ".."})):
                continue
            folder, base = os.path.split(member.name)
            name, dot, ending = base.partition(".")
            if not dot and member.fault.startswith("is a link"):  # perhaps to a folder of samples
                raise InputError(f"{path}/{member.name} {member.fault}.")
            if not dot:
                passed_over(member.name)
                continue
            name, ending = os.path.join(folder, name), f".{ending.lower()}"
            if members and (name != stem or ending in members):
                yield stem, members
                members = {}
            start = tar.read(member, CHECKED_BYTES) if is_read(ending) and member.size else b""
            stem, members[ending] = name, SampleMember(member, start)
    if members:
        yield stem, members


def _choose_member(path: str, stem: str, members: SampleMembers, endings: Endings) -> SampleMember:
    exact = [ending for ending in members if ending in endings]
    found = exact or [ending for ending in members if not endings or ending.endswith(endings)]
    if len(found) != 1:
        fault = "several members that fit" if found else f"no {' or '.join(endings)}"
        raise InputError(
            f"{path}/{stem} has {fault}, among {', '.join(members)}. Name the member under "
            "endings, and keep each sample's members together and each once (tar --sort=name)."
        )
    if (member := members[found[0]].member).fault:
        raise InputError(f"{path}/{member.name} {member.fault}.")
    return members[found[0]]


def _read_label(path: str, found: SampleMember) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if found.member.size <= CHECKED_BYTES and (text := found.start.decode("utf-8-sig").strip()):
            return sys.intern(text)
    raise InputError(
        f"{path}/{found.member.name} holds no class's number or name, as UTF-8 text. "
        "Correct it, or list that member under extras."
    )


class _TarScan:
    """The keys, labels and byte ranges of the samples in one tar file, held in arrays.

    `fields` has each field's endings, and `label` those of the label's member.
    """

    def __init__(
        self, root: str, name: str, copy: Path | None, fields: list[Endings], label: Endings
    ) -> None:
        self.path, self._copy = f"{root}/{name}", copy
        self.file = ListedFile.at(str(copy or self.path))
        self.rows = array.array("Q")
        """For each sample and field: the offset, the length and the check of `FileField`."""
        self.labels: list[str] = []
        self.passed_over: list[str] = []
        keys = (f"{name}/{stem}" for stem in self._scan(fields, label))
        self.keys = string_array(deduplicate_keys(keys))
        self.file.refuse_if_changed()

    def _scan(self, fields: list[Endings], label: Endings) -> Iterator[str]:
        path, signature = self.path, self.file.signature
        for stem, members in iter_tar_samples(
            path,
            lambda ending: not signature or ending.endswith(label),
            self.passed_over.append,
            self._copy,
        ):
            for endings in fields:
                member, start = _choose_member(path, stem, members, endings)
                check = signature or xxhash.xxh3_64_intdigest(start)
                self.rows.extend((member.offset, member.size, check))
            if label:
                self.labels.append(_read_label(path, _choose_member(path, stem, members, label)))
            yield stem


def _without_compressed_copies(names: list[str]) -> list[str]:
    """Leave out the compressed files that lie beside what was unpacked from them."""
    unpacked = {name for name in names if name.endswith(".tar")}
    kept = dict[str, str]()
    for name in names:
        plain = _COMPRESSED_ENDING.sub(".tar", name)
        if (name == plain or plain not in unpacked) and kept.setdefault(plain, name) != name:
            raise InputError(
                f"{kept[plain]} and {name} seem to be one tar file, whose samples would come "
                "twice. Move one away, or if they differ, rename it."
            )
    return list(kept.values())


def _refuse_mixed_parts(root: Location, names: list[str], scans: list[_TarScan]) -> None:
    """A tar file's name overrules its members' folders, which stay when data is split anew."""
    if held_out.is_one_part(root.name):
        return
    unnamed = (pair for pair in zip(names, scans, strict=True) if not held_out.purpose_of(pair[0]))
    stems = (key[len(name) + 1 :] for name, scan in unnamed for key in iter_strings(scan.keys))
    if mixed := held_out.mixed_folders(stems):
        remedy = (
            "Make tar files of each part. If all their members are for one purpose, put it in "
            "their names, as in train-000.tar."
        )
        raise mixed_parts_error(root / names[0] if len(names) == 1 else root, mixed, remedy)


def tar_names(source: WebDataset) -> list[str]:
    """The source's files, relative to its root."""
    return _without_compressed_copies(find_containers(source.path, ENDINGS))


def is_compressed(name: str) -> bool:
    return bool(_COMPRESSED_ENDING.search(name))


def list_tars(source: WebDataset, decodable: Sequence[str]) -> SourceListing:
    """List a `webdataset` source. `decodable` are the field's endings if it names none."""
    names = tar_names(source)
    if compressed := next(filter(is_compressed, names), None):
        raise NeedsStoreError(f"{root_of(source.path)}/{compressed} is compressed, so it")
    return list_copies(source, decodable, dict.fromkeys(names))[0]


def list_copies(
    source: WebDataset, decodable: Sequence[str], copies: Mapping[str, Path | None]
) -> tuple[SourceListing, Positions]:
    """List some tar files, all in place or all from unpacked copies; and each sample's file."""
    root, names = str(root_of(source.path)), list(copies)
    wanted = {source.field: normalize_extensions(source.endings or decodable)}
    wanted |= {extra: normalize_extensions([extra]) for extra in source.extras}
    label = normalize_extensions([source.labels] if source.labels else [])

    def scan(name: str) -> _TarScan:
        return _TarScan(root, name, copies[name], list(wanted.values()), label)

    scans = list(storage_path(root).map_reads(scan, names, large=True))
    if not any(counts := [len(it.keys) for it in scans]):
        raise InputError(f"{source.path} holds no samples. Pass --data with the files that do.")
    _refuse_mixed_parts(storage_path(root), names, scans)
    labels = [label for it in scans for label in it.labels]
    where = f'the member "{source.labels}"'
    classes = encode_labels(labels, where, source.classes) if labels else ()
    catalog = SampleCatalog.of((key for it in scans for key in iter_strings(it.keys)), *classes)

    tars = np.repeat(np.arange(len(names)), counts)
    paths = (os.fsencode(copy or name) for name, copy in copies.items())
    files = pa.DictionaryArray.from_arrays(tars, pa.array(paths, pa.binary()))
    at_url = is_url(scans[0].file.path)
    statuses = np.array([it.file.status for it in scans], np.int64)[tars] if at_url else None
    table = np.concatenate([np.asarray(it.rows) for it in scans]).reshape(len(tars), -1, 3)
    spans = tuple(
        FileField(field, root, files, table[:, n, :2].view(np.int64), statuses, table[:, n, 2])
        for n, field in enumerate(wanted)
    )
    others = [f"{it.path}/{name}" for it in scans for name in it.passed_over]
    notes = ignored_note(len(others), "member", " with no ending", "".join(others[:1]))
    return SourceListing(catalog, root, spans, notes=notes), tars
