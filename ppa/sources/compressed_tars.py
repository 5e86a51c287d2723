"""Compressed tar files, which are unpacked in one pass and then listed like any others."""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import tarfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ppa.errors import Error, InputError, os_error_text
from ppa.pipeline.sources import WebDataset
from ppa.progress import Progress
from ppa.sources.file_hashes import (
    ListedFile,
    both_ends,
    file_version,
    hash_file,
    hash_text,
    naming_read_errors,
)
from ppa.sources.paths.search import root_of
from ppa.sources.spool import HEAD_BYTES, SpooledListing, SpoolFolder, SpoolSummary
from ppa.sources.webdataset import is_compressed, iter_tar_samples, list_copies, tar_names
from ppa.storage.locations import is_url, storage_path
from ppa.units import format_count, format_size

_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,  # Arrow refuses the zeros with which bsdtar pads what it pipes
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": functools.partial(pa.CompressedInputStream, compression="zstd"),
    b"\x50\x2a\x4d\x18": functools.partial(pa.CompressedInputStream, compression="zstd"),  # pzstd
    b"\x04\x22\x4d\x18": functools.partial(pa.CompressedInputStream, compression="lz4"),
}
"""By a file's first bytes, since a download may have been unpacked and kept its name."""
_HEAD_FILES, _BLOCK_BYTES = 8, 2**20
_RESERVE_BYTES = 16 * _BLOCK_BYTES
"""Unpacking stops when the disk has no more than this left."""


def _version(path: str) -> int:
    """A hash that a copy of the file shares, if its end holds a checksum of all of it."""
    if is_url(path):
        return hash_text(file_version(path))
    with naming_read_errors(path), open(path, "rb") as file:
        is_summed, size = file.read(2) == b"\x1f\x8b", os.fstat(file.fileno()).st_size
        file.seek(max(size - 8, 0))
        is_summed &= any(file.read())  # padding and bgzip's last block are zeros
    return hash_text(f"{size if is_summed else file_version(path)} {hash_file(path, both_ends)}")


def _state(names: Sequence[str], versions: Sequence[int]) -> str:
    return f"{hash_text(ascii((names, versions))):016x}"


def tars_state(source: WebDataset) -> str:
    """A digest of the source's files that reads only their ends."""
    root, names = root_of(source.path), tar_names(source)
    return _state(names, [_version(f"{root}/{name}") for name in names])


def _decompressed(file: IO[bytes]) -> Any:
    start = file.read(8)
    file.seek(0)
    return next((it(file) for magic, it in _OPENERS.items() if start.startswith(magic)), file)


def _read_block(path: str, unpacked: IO[bytes]) -> bytes:
    try:
        return unpacked.read(_BLOCK_BYTES)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Restore it.") from None


def _unpack(path: str, copy: Path, folder: SpoolFolder, most: int | None) -> int | None:
    """Unpack a file. If it stops after `most` bytes, it returns how many it had read by then."""
    with naming_read_errors(path):
        listed, file = ListedFile.at(path), storage_path(path).open("rb")
    with file, _decompressed(file) as unpacked, copy.open("wb") as out:
        while block := _read_block(path, unpacked):
            if most is not None and out.tell() >= most:
                return int(file.tell())
            if folder.free_bytes() < _RESERVE_BYTES:
                raise Error(
                    f"{folder.path} has no room to unpack {path}: {format_size(out.tell())} of "
                    "it has filled the disk. A build needs room for the unpacked tar files beside "
                    "the store. Make room, or name a folder on another disk."
                )
            out.write(block)
    listed.refuse_if_changed()
    return None


def _end_at_last_whole_sample(copy: Path) -> None:
    """Make a whole tar file of one's start, by leaving out the sample in which that ends."""
    end, last = 0, None
    with contextlib.suppress(tarfile.TarError), tarfile.open(copy, "r:") as tar:
        for header in tar:
            folder, name = os.path.split(header.name)
            if (stem := (folder, name.partition(".")[0])) != last and stem[1]:
                end, last = header.offset, stem
    os.truncate(copy, end)
    os.truncate(copy, end + 2 * tarfile.BLOCKSIZE)


def _unpack_whole_samples(
    path: str, copy: Path, folder: SpoolFolder, most: int | None
) -> int | None:
    try:
        if (stopped_at := _unpack(path, copy, folder, most)) is not None:
            _end_at_last_whole_sample(copy)
    except OSError as error:
        raise Error(f"unpacking into {folder.path} failed: {os_error_text(error)}.") from error
    return stopped_at


def first_members(path: str) -> list[str]:
    """The endings of the members of the first sample in a tar file, which may be compressed."""
    folder = SpoolFolder() if is_compressed(path) else None
    copy = folder.new_file() if folder else None
    if folder and copy:
        _unpack_whole_samples(path, copy, folder, HEAD_BYTES // _HEAD_FILES)
    return next((list(members) for _, members in iter_tar_samples(path, copy=copy)), [])


def has_compressed_tars(source: object) -> bool:
    return isinstance(source, WebDataset) and any(map(is_compressed, tar_names(source)))


def spool_tars(
    source: WebDataset,
    decodable: Sequence[str],
    folder: SpoolFolder,
    progress: Progress,
    head: bool = False,
) -> SpooledListing:
    """Unpack the source's files into `folder`, and list them. With `head`, the starts of a few."""
    root, names, started = root_of(source.path), tar_names(source), time.process_time()
    versions = {name: _version(f"{root}/{name}") for name in names}
    sizes = {name: (root / name).stat().st_size for name in names}
    chosen, most = names, None
    if head and sum(sizes.values()) > HEAD_BYTES / _HEAD_FILES:
        chosen = names[:: -(-len(names) // _HEAD_FILES)]
    if head:
        most = HEAD_BYTES // len(chosen)
    progress.begin("Unpacking the tar files", sum(sizes.values()))
    copies, read, is_whole = {name: folder.new_file() for name in chosen}, 0, chosen == names
    for name, copy in copies.items():
        stopped_at = _unpack_whole_samples(f"{root}/{name}", copy, folder, most)
        read, is_whole = read + (stopped_at or sizes[name]), is_whole and stopped_at is None
        progress.advance(sizes[name])

    listing, tars = list_copies(source, decodable, copies)
    total = len(listing) if is_whole else round(len(listing) * sum(sizes.values()) / read)
    state, cpu_s = _state(names, [*versions.values()]), time.process_time() - started
    summary = SpoolSummary(folder, state, is_whole, total, cpu_s / len(listing))
    if not is_whole:
        note = (
            f"The tar files are compressed, so only {format_count(len(listing), 'sample')} of "
            f"about {total:,} were read. `ppa build` reads them all."
        )
        listing = replace(listing, notes=(*listing.notes, note))
    stamps = np.array([versions[name] for name in chosen], np.uint64)[tars]
    return SpooledListing(**vars(listing), summary=summary, versions=stamps)
