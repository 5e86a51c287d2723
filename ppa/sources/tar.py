"""Finding where the members of an uncompressed tar file lie, and noticing damage to it."""

import bisect
import contextlib
import functools
import os
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, NamedTuple

from ppa.errors import InputError
from ppa.storage.locations import storage_path

_END_MARKER = 2 * tarfile.BLOCKSIZE
_LARGEST_RECORD = 2**20
_MAX_LINKS = 40


class TarMember(NamedTuple):
    """A member's name, and the byte range of its contents: for a link, those of its target."""

    name: str
    offset: int
    size: int
    fault: str = ""
    """Why no range holds its contents, and the remedy."""


class _TarEntry(NamedTuple):
    """The few values kept of a member's header, since a `TarInfo` takes several times as much."""

    offset: int
    size: int
    type: bytes
    link: str

    @classmethod
    def of(cls, header: tarfile.TarInfo) -> "_TarEntry":
        kind = tarfile.GNUTYPE_SPARSE if header.issparse() else header.type
        return cls(header.offset_data, header.size, kind, header.linkname)


_FOLDER = _TarEntry(0, 0, tarfile.DIRTYPE, "")


def _normalize_name(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _check_end(file: IO[bytes], end: int) -> None:
    """`tarfile` takes any header that it can't read for the end, which only padding may follow."""
    size = file.seek(0, os.SEEK_END)
    if size < end + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it ends early")
    file.seek(end)
    rest = file.read(2 * _LARGEST_RECORD + _END_MARKER)
    if any(rest[: tarfile.BLOCKSIZE]):
        raise tarfile.ReadError(f"the header at byte {end:,} is damaged")
    if rest.strip(b"\0"):  # members that were overwritten with zeros look just like a join
        raise tarfile.ReadError(
            f"it ends at byte {end:,} and then goes on, so it is damaged or was joined with cat, "
            "where tar --concatenate was needed"
        )
    record = max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD))
    if size - end >= 2 * record + _END_MARKER:  # tar --concatenate pads twice
        raise tarfile.ReadError(f"it has zeros where members should be, from byte {end:,}")


def _headers(file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while header := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
            if header.size < 0:
                raise tarfile.ReadError(f"the header at byte {header.offset:,} is damaged")
            yield header
        _check_end(file, tar.offset)


class TarReader(contextlib.ExitStack):
    """An open tar file, whose members can be listed and read.

    Within its `with` block, any failure to read it is an error that names it.
    """

    def __init__(self, path: str, name: str | None = None) -> None:
        """`name` is the file that it was unpacked from, if it was."""
        super().__init__()
        self._path, self._name, self._offset = path, name or path, 0
        self.enter_context(self._named_errors())

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self._name} can't be read: {error.strerror}. Restore it.") from None
        except (tarfile.TarError, ValueError, LookupError, OverflowError, MemoryError) as error:
            rename = ", or if it is compressed, end its name in .tar.gz or the like"
            raise InputError(
                f"{self._name} is not a whole tar file ({error}). Restore it"
                f"{rename if self._name == self._path else ''}."
            ) from None

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return self.enter_context(storage_path(self._path).open("rb"))

    @functools.cached_property
    def _seeker(self) -> IO[bytes]:
        """A second handle, for links' targets: at a URL, each jump in `_file` fetches megabytes."""
        return self.enter_context(storage_path(self._path).open("rb", tarfile.BLOCKSIZE))

    @functools.cached_property
    def _entries(self) -> dict[str, list[_TarEntry]]:
        """All headers by name, in the file's order. Only a tar file with links pays for this."""
        entries = defaultdict[str, list[_TarEntry]](list)
        with storage_path(self._path).open("rb") as file:
            for header in _headers(file):
                entries[name := _normalize_name(header.name)].append(_TarEntry.of(header))
                while (name := posixpath.dirname(name)) and name not in entries:
                    entries[name].append(_FOLDER)
        return {".": [_FOLDER], **entries}

    def _through_folders(self, name: str) -> str:
        """Replace the first of a name's folders that is a symbolic link by its target."""
        parts = name.split("/")
        for depth in range(1, len(parts)):
            entry = self._entries.get("/".join(parts[:depth]), [_FOLDER])[-1]
            if entry.type == tarfile.SYMTYPE:
                return posixpath.normpath(
                    posixpath.join(*parts[: depth - 1], entry.link, *parts[depth:])
                )
        return name

    def _target(self, name: str, entry: _TarEntry) -> _TarEntry | None:
        """What a link would hold once the file is unpacked. None if that lies outside it."""
        for _ in range(_MAX_LINKS):
            if entry.type == tarfile.LNKTYPE:  # to whatever had that name when the link was added
                earlier = self._entries.get(_normalize_name(entry.link), [])
                found = earlier[: bisect.bisect_left(earlier, (entry.offset,))]
            elif entry.type == tarfile.SYMTYPE:
                name = posixpath.normpath(posixpath.join(posixpath.dirname(name), entry.link))
                for _ in range(_MAX_LINKS):
                    name = name if name in self._entries else self._through_folders(name)
                found = self._entries.get(name, [])
            else:
                return entry
            if not found:
                return None
            entry = found[-1]
        return None

    def members(self) -> Iterator[TarMember]:
        """The members in order, without folders and links to folders."""
        for header in _headers(self._file):
            self._offset, own = header.offset_data, _normalize_name(header.name)
            # tar stores a file that it was given twice as a link to itself, the second time.
            links_to_itself = header.islnk() and _normalize_name(header.linkname) == own
            if links_to_itself and self._entries[own][0].offset < header.offset_data:
                continue
            if (entry := self._target(own, _TarEntry.of(header))) is None:
                fault = (
                    f"is a link to {header.linkname}, which is not in the tar file. Make the tar "
                    "file again with --dereference"
                )
            elif entry.type == tarfile.DIRTYPE:
                continue
            elif entry.type == tarfile.GNUTYPE_SPARSE:
                fault = "is stored with holes. Make the tar file again without --sparse"
            elif entry.type not in tarfile.REGULAR_TYPES:
                fault = "is not a regular file. Make the tar file again without it"
            else:
                yield TarMember(header.name, entry.offset, entry.size)
                continue
            yield TarMember(header.name, 0, 0, fault)

    def read(self, member: TarMember, most: int) -> bytes:
        """The start of a member. It is quickest for the one that `members` has just given."""
        file = self._file if member.offset == self._offset else self._seeker
        file.seek(member.offset)
        if len(data := file.read(size := min(member.size, most))) < size:
            raise tarfile.ReadError("it ends early")
        return data
