"""The `webdataset` source. Its members are read in place, by their offsets in the tar files."""

import array
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from ppa.errors import InputError
from ppa.remote.readers import LARGE_READS, in_order
from ppa.remote.url import Location, Url, at, is_url
from ppa.sources import heldout
from ppa.sources.catalog import Catalog, distinct, each, texts
from ppa.sources.files import dotted
from ppa.sources.folders import is_litter
from ppa.sources.labels import numbered
from ppa.sources.listing import Listing, Spans
from ppa.sources.tar import Member, TarReader
from ppa.sources.versions import CHECKED_BYTES, changed, signature
from ppa.sources.walk import containers, mixed_parts, root_of
from ppa.spec.sources import WebDataset
from ppa.units import count_of

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.lz4")
ENDINGS = (".tar", *_COMPRESSED)
"""Compressed files are among them so that they are refused, and not passed over."""
_PACKED = re.compile(f"({'|'.join(map(re.escape, _COMPRESSED))})$", re.I)


class Found(NamedTuple):
    """A sample's member, with its first bytes if they were asked for."""

    member: Member
    start: bytes


Members = dict[str, Found]
"""By ending."""


def samples_in(
    path: str,
    is_read: Callable[[str], bool] = lambda ending: False,
    passed_over: Callable[[str], object] = lambda name: None,
) -> Iterator[tuple[str, Members]]:
    """Each sample's name and members. An ending that comes again starts another sample.

    `is_read` picks the members whose first bytes are read, and `passed_over` is told of those
    that have no ending.
    """
    stem, members = "", Members()
    with TarReader(path) as tar:
        for member in tar.members():
            if any(map(is_litter, set(member.name.split("/")) - {".", ".."})):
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
            stem, members[ending] = name, Found(member, start)
    if members:
        yield stem, members


def _chosen(path: str, stem: str, members: Members, endings: tuple[str, ...]) -> Found:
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


def _label(path: str, found: Found) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if found.member.size <= CHECKED_BYTES and (text := found.start.decode("utf-8-sig").strip()):
            return sys.intern(text)
    raise InputError(
        f"{path}/{found.member.name} holds no class's number or name, as UTF-8 text. "
        "Correct it, or list that member under extras."
    )


@dataclass
class _Scan:
    """The samples of one tar file, held in arrays."""

    path: str
    fields: list[tuple[str, ...]]
    """Each field's endings."""
    label: tuple[str, ...]
    rows: "array.array[int]" = field(default_factory=lambda: array.array("Q"))
    """For each sample and field: the offset, the length and the check of `Spans`."""
    labels: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)

    def run(self, name: str) -> "_Scan":
        before = self._version()
        self.keys = texts(distinct(f"{name}/{stem}" for stem in self._stems(before)))
        if self._version() != before:
            raise changed(self.path)
        self.version = before
        return self

    def _version(self) -> tuple[int, ...]:
        if not is_url(self.path):
            return (signature(self.path),)
        if status := (url := Url(self.path)).parent.statuses([url.name]).get(url.name):
            return status
        raise changed(self.path)

    def _stems(self, version: tuple[int, ...]) -> Iterator[str]:
        path, remote = self.path, is_url(self.path)
        for stem, members in samples_in(
            path, lambda ending: remote or ending.endswith(self.label), self.passed_over.append
        ):
            for endings in self.fields:
                member, start = _chosen(path, stem, members, endings)
                check = xxhash.xxh3_64_intdigest(start) if remote else version[0]
                self.rows.extend((member.offset, member.size, check))
            if self.label:
                self.labels.append(_label(path, _chosen(path, stem, members, self.label)))
            yield stem


def _without_packed_twins(names: list[str]) -> list[str]:
    """Without the compressed files that lie beside what was unpacked from them."""
    listed = set(names)
    return [it for it in names if not (_PACKED.search(it) and _PACKED.sub(".tar", it) in listed)]


def _refuse_mixed_parts(root: Location, names: list[str], scans: list[_Scan]) -> None:
    """A tar file's name overrules its members' folders, which stay when data is split anew."""
    if heldout.is_one_part(root.name):
        return
    unnamed = (pair for pair in zip(names, scans, strict=True) if not heldout.purpose_of(pair[0]))
    stems = (key[len(name) + 1 :] for name, scan in unnamed for key in each(scan.keys))
    if mixed := heldout.mixed_folders(stems):
        remedy = (
            "Make tar files of each part. If all their members are for one purpose, put it in "
            "their names, as in train-000.tar."
        )
        raise mixed_parts(root / names[0] if len(names) == 1 else root, mixed, remedy)


def list_tars(source: WebDataset, decodable: Sequence[str]) -> Listing:
    root, names = str(root_of(source.path)), _without_packed_twins(containers(source.path, ENDINGS))
    wanted = {source.field: dotted(source.endings or decodable)}
    wanted |= {extra: dotted([extra]) for extra in source.extras}
    label = dotted([source.labels] if source.labels else [])

    def scan(name: str) -> _Scan:
        return _Scan(f"{root}/{name}", list(wanted.values()), label).run(name)

    # A thread would go on scanning a large local file after Ctrl-C.
    scans = list(in_order(scan, names, LARGE_READS) if is_url(root) else map(scan, names))
    if not any(counts := [len(it.keys) for it in scans]):
        raise InputError(f"{source.path} holds no samples. Pass --data with the files that do.")
    _refuse_mixed_parts(at(root), names, scans)
    labels = [label for it in scans for label in it.labels]
    classes = numbered(labels, f'the member "{source.labels}"', source.classes) if labels else ()
    catalog = Catalog.of((key for it in scans for key in each(it.keys)), *classes)

    tars = np.repeat(np.arange(len(names)), counts)
    files = pa.DictionaryArray.from_arrays(tars, pa.array(map(os.fsencode, names), pa.binary()))
    statuses = np.array([it.version for it in scans], np.int64)[tars] if is_url(root) else None
    table = np.concatenate([np.asarray(it.rows) for it in scans]).reshape(len(tars), -1, 3)
    spans = tuple(
        Spans(field, root, files, table[:, n, :2].view(np.int64), statuses, table[:, n, 2])
        for n, field in enumerate(wanted)
    )
    others = [f"{it.path}/{name}" for it in scans for name in it.passed_over]
    note = f"Ignored {count_of(len(others), 'member')} with no ending, such as"
    return Listing(catalog, root, spans, notes=tuple(f"{note} {name}." for name in others[:1]))
