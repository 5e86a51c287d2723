"""The storage interface for objects at URLs."""

import contextlib
import errno
import hashlib
import io
import os
import re
import tempfile
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ppa.errors import InputError, ReadError
from ppa.storage.client import AZURE, HTTP, S3, AccessDeniedError, ShortReadError, request
from ppa.storage.interface import FolderLock, R, StoragePath, T
from ppa.storage.lease import ObjectLease
from ppa.storage.read_pool import LARGE_READS_IN_FLIGHT, SMALL_READS_IN_FLIGHT, threaded_map
from ppa.wording import spell

REQUEST_BYTES = 4 * 2**20
"""What one request fetches of an object that is read from end to end."""

_WRITABLE = (*S3, *AZURE, "gs", "gcs", "memory")
"""The schemes in which an upload appears whole or not at all."""
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "last_modified", "mtime", "created")
_PAGE = re.compile(r"\.x?html?$", re.I)
_MAX_STATS_WITHOUT_LISTING, _MAX_INDEX_DEPTH = 16, 32


class ObjectStatus(NamedTuple):
    """An object's size and version, under the names that `os.stat` gives a file's."""

    st_size: int
    st_mtime_ns: int
    """A hash of the object's tag: no time, but it changes when the object does."""

    @classmethod
    def of(cls, url: "Url", info: dict[str, Any]) -> "ObjectStatus":
        if info["size"] is None:
            raise ReadError(f"{url} has no known size. Serve it with a Content-Length.")
        tag = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "").strip('"')
        return cls(info["size"], int(hashlib.blake2b(tag.encode(), digest_size=7).hexdigest(), 16))


@dataclass(frozen=True, order=True)
class Url(StoragePath):
    """An object, or a prefix that stands for a folder, in an object store or on a web server."""

    is_remote = True
    text: str
    """With no escapes, and no slash at its end."""

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def scheme(self) -> str:
        return self.text.partition(":")[0]

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0]) if self.text.count("/") > 2 else self

    @property
    def server(self) -> str:
        """The scheme and host, or "s3", since all buckets are behind one endpoint."""
        return "s3" if self.scheme in S3 else "/".join(self.text.split("/")[:3])

    @property
    def _encoded(self) -> str:
        if self.scheme not in HTTP:
            return self.text
        return self.server + urllib.parse.quote(self.text[len(self.server) :], "/:@+,=")

    def _request(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return request(self.text, method, self._encoded, *arguments, **options)
        except AccessDeniedError:
            if self.scheme not in S3 or not self._is_listed_as_absent(method):
                raise
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.text)

    def _is_listed_as_absent(self, method: str) -> bool:
        """Whether a listing shows that what a refused read asked for does not exist.

        Under a policy that is limited to `photos/*`, S3 answers 403 and not 404 for `photos`
        itself, and for missing objects below it.
        """
        bucket, _, key = self.text.partition("://")[2].partition("/")
        prefixes = {"info": (key, f"{key}/"), "cat_file": (key, f"{key}/"), "find": (f"{key}/",)}
        for prefix in prefixes.get(method, ()) if key else ():
            with contextlib.suppress(AccessDeniedError):
                query: dict[str, Any] = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1}
                reply = request(self.text, "call_s3", "list_objects_v2", **query)
                first = [it["Key"] for it in reply.get("Contents", ())]
                return not first if method == "find" else first != [key]
        return False

    def absolute(self) -> "Url":
        return self

    def stat(self) -> ObjectStatus:
        info = self._request("info") if self.parent != self else {"type": "directory"}
        # A web server may show a folder's index page without leading to a name with a slash.
        is_index = info.get("mimetype") == "text/html" and not _PAGE.search(self.name)
        if info["type"] != "file" or info.get("url", "").endswith("/") or is_index:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.text)
        return ObjectStatus.of(self, info)

    def _status(self) -> ObjectStatus | None:
        with contextlib.suppress(FileNotFoundError):
            return self.stat()
        return None

    def is_file(self) -> bool:
        return self._status() is not None

    exists = is_file

    def statuses(self, names: Sequence[str]) -> dict[str, ObjectStatus]:
        """The status of each of these objects below it that exists. Many are got by one listing."""
        if len(names) > _MAX_STATS_WITHOUT_LISTING and self.scheme not in HTTP:
            with contextlib.suppress(InputError):  # one may be allowed to read, but not to list
                listed = self.find()
                return {name: listed[name] for name in names if name in listed}
        found = self.map_reads(lambda name: (self / name)._status(), names, large=False)
        return {name: status for name, status in zip(names, found, strict=True) if status}

    def find(self) -> dict[str, ObjectStatus]:
        """List every object below it, by its relative name."""
        if self.scheme in HTTP:
            return self._crawl_index()
        try:
            listed = self._request("find", detail=True)
        except FileNotFoundError:
            return {}
        path = self.text.partition("://")[2]  # some file systems leave the host out of names
        inside = re.compile(f"/?({re.escape(path)}|{re.escape(path.partition('/')[2])})/(.*[^/])")
        matches = ((inside.fullmatch(name), info) for name, info in listed.items())
        return {
            match[2]: ObjectStatus.of(self, info)
            for match, info in matches
            if match and info["type"] == "file"
        }

    def _crawl_index(self) -> dict[str, ObjectStatus]:
        """List the files that a web server's index pages lead to."""
        base = f"{self._encoded}/"
        if base.count("/") > _MAX_INDEX_DEPTH:
            raise InputError(f"the index pages above {self} never end. List the files in a table.")
        try:
            links = request(self.text, "ls", base, detail=False)
        except FileNotFoundError:
            return {}
        links = {link.removeprefix(base).removeprefix("./").rstrip("/") for link in links}
        names = [urllib.parse.unquote(it) for it in links if re.fullmatch(r"[^./?#][^/?#]*", it)]
        found = self.statuses(names)
        for folder in set(names) - found.keys():
            found |= {f"{folder}/{name}": it for name, it in (self / folder)._crawl_index().items()}
        return found

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in sorted({key.partition("/")[0] for key in self.find()}))

    def read_bytes(self) -> bytes:
        return bytes(self._request("cat_file"))

    def read_range(
        self, offset: int, length: int, *, whole: bool = False, stop: Future[None] | None = None
    ) -> bytes:
        """With `whole`, the range must be all of the object. Finishing `stop` cancels the read."""

        def check(data: bytes) -> None:
            if len(data) > length and not whole:
                raise ReadError(
                    f"{self} came whole when a part was asked for. Serve it with Range requests."
                )
            if len(data) == length:
                return
            # Only the server can tell a reply that was cut from an object that has changed.
            if (size := self.stat().st_size) < offset + length or (whole and size != length):
                raise ReadError(
                    f"{self} has {size:,} bytes, and {offset + length:,} were expected. "
                    "Restore it, or start again if it was meant to change."
                )
            raise ShortReadError(f"only {len(data):,} of {length:,} bytes came")

        if not length:
            return b""
        span = {} if whole else {"start": offset, "end": offset + length}
        return bytes(self._request("cat_file", check=check, stop=stop, **span))

    def read_chunks(self) -> Iterator[bytes]:
        size = self.stat().st_size

        def chunk(offset: int) -> bytes:
            length = min(REQUEST_BYTES, size - offset)
            return self.read_range(offset, length, whole=length == size)

        return self.map_reads(chunk, range(0, size, REQUEST_BYTES), large=True)

    @contextlib.contextmanager
    def local_file(self) -> Iterator[Path]:
        with tempfile.TemporaryFile() as file:  # without a name, not even a kill leaves it behind
            file.writelines(self.read_chunks())
            file.seek(0)
            yield Path(descriptor_path(file))

    def map_reads(self, read: Callable[[T], R], items: Iterable[T], *, large: bool) -> Iterator[R]:
        return threaded_map(read, items, LARGE_READS_IN_FLIGHT if large else SMALL_READS_IN_FLIGHT)

    def total_bytes(self) -> int:
        return sum(status.st_size for status in self.find().values() or [self.stat()])

    def open(self, mode: str = "rb", buffering: int = REQUEST_BYTES) -> IO[bytes]:
        assert mode == "rb"
        return io.BufferedReader(_UrlFile(self), max(buffering, 1))

    def refuse_if_read_only(self, flag: str) -> None:
        if self.scheme not in _WRITABLE:
            raise InputError(
                f"{spell(flag)} {self} can only be read. "
                "Name a folder, or a URL in S3, GCS or Azure."
            )

    def write_bytes(self, data: bytes) -> None:
        self._request("pipe_file", data)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a prefix exists once there are objects below it."""

    def staging_file(self, name: str) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def commit(self, staged: IO[bytes]) -> None:
        # Outside Linux, opening it by that name shares its offset, which a failed try has moved.
        source = descriptor_path(staged)
        request(self.text, "put_file", source, self._encoded, before=lambda: staged.seek(0))

    def replace(self, target: Any) -> None:
        """Move the object, as `Path.replace` does. The server copies it."""
        self._request("cp_file", target._encoded)
        self.unlink()

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a try whose reply was lost has removed it
            self._request("rm_file")

    def remove_all(self) -> None:
        objects = [self] if self.is_file() else [self / name for name in self.find()]
        list(self.map_reads(Url.unlink, objects, large=False))

    def lock(self) -> FolderLock:
        return ObjectLease(self.parent)


class _UrlFile(io.RawIOBase):
    """An object as a seekable, unbuffered file. Each read is one request."""

    def __init__(self, url: Url) -> None:
        self._url, self._size, self._offset = url, url.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self._size - self._offset), 0)
        memoryview(buffer).cast("B")[:length] = self._url.read_range(self._offset, length)
        self._offset += length
        return length


def descriptor_path(file: IO[bytes]) -> str:
    """A path by which this process can open an open file again, even one without a name."""
    return f"/dev/fd/{file.fileno()}"
