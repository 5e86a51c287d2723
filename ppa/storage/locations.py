"""`Url`, which has as much of `Path`'s interface as ppa uses, and telling the two apart."""

import contextlib
import errno
import hashlib
import io
import os
import re
import tempfile
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ppa.errors import InputError, ReadError
from ppa.storage.client import HTTP, S3, AccessDeniedError, ShortReadError, request
from ppa.storage.read_pool import LARGE_READS_IN_FLIGHT, SMALL_READS_IN_FLIGHT, threaded_map

REQUEST_BYTES = 4 * 2**20
"""What one request fetches of an object that is read from end to end."""

_URL = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+.-]+://", re.I)
_THROUGH_PATH = re.compile(r"^(s3|gs|az|https?):/(?!/)")
_PASSWORD = re.compile(r"[^/]*:(?!\d+/)[^@]*@")
_AZURE = ("az", "abfs", "abfss")
_WRITABLE = (*S3, *_AZURE, "gs", "gcs", "memory")
"""Where an upload appears whole or not at all."""
_VERSIONS = ("ETag", "etag", "Last-Modified", "last_modified", "mtime", "created")
_PAGE = re.compile(r"\.x?html?$", re.I)
_FEW, _DEEPEST = 16, 32


class ObjectStatus(NamedTuple):
    st_size: int
    st_mtime_ns: int
    """A hash of the object's tag: no time, but it changes when the object does."""

    @classmethod
    def of(cls, url: "Url", info: dict[str, Any]) -> "ObjectStatus":
        if info["size"] is None:
            raise ReadError(f"{url} has no known size. Serve it with a Content-Length.")
        tag = next((str(info[key]) for key in _VERSIONS if info.get(key)), "").strip('"')
        return cls(info["size"], int(hashlib.blake2b(tag.encode(), digest_size=7).hexdigest(), 16))


@dataclass(frozen=True, order=True)
class Url:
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
        """All buckets are behind one endpoint."""
        return "s3" if self.scheme in S3 else "/".join(self.text.split("/")[:3])

    @property
    def _sent(self) -> str:
        if self.scheme not in HTTP:
            return self.text
        return self.server + urllib.parse.quote(self.text[len(self.server) :], "/:@+,=")

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return request(self.text, method, self._sent, *arguments, **options)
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
        info = self._ask("info") if self.parent != self else {"type": "directory"}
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
        """Of those of these objects below it that exist. Many are quicker listed than asked for."""
        if len(names) > _FEW and self.scheme not in HTTP:
            with contextlib.suppress(InputError):  # one may be allowed to read, but not to list
                listed = self.find()
                return {name: listed[name] for name in names if name in listed}
        found = threaded_map(lambda name: (self / name)._status(), names, SMALL_READS_IN_FLIGHT)
        return {name: status for name, status in zip(names, found, strict=True) if status}

    def find(self) -> dict[str, ObjectStatus]:
        """Every object below it, by its relative name."""
        if self.scheme in HTTP:
            return self._linked()
        try:
            listed = self._ask("find", detail=True)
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

    def _linked(self) -> dict[str, ObjectStatus]:
        """What a web server's index pages lead to."""
        base = f"{self._sent}/"
        if base.count("/") > _DEEPEST:
            raise InputError(f"the index pages above {self} never end. List the files in a table.")
        try:
            links = request(self.text, "ls", base, detail=False)
        except FileNotFoundError:
            return {}
        links = {link.removeprefix(base).removeprefix("./").rstrip("/") for link in links}
        names = [urllib.parse.unquote(it) for it in links if re.fullmatch(r"[^./?#][^/?#]*", it)]
        found = self.statuses(names)
        for folder in set(names) - found.keys():
            found |= {f"{folder}/{name}": it for name, it in (self / folder)._linked().items()}
        return found

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in sorted({key.partition("/")[0] for key in self.find()}))

    def read_bytes(self) -> bytes:
        return bytes(self._ask("cat_file"))

    def read(
        self, offset: int, length: int, *, whole: bool = False, stop: Future[None] | None = None
    ) -> bytes:
        """Exactly these bytes. With `whole`, they must be all that the object holds."""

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
        return bytes(self._ask("cat_file", check=check, stop=stop, **span))

    def pieces(self) -> Iterator[bytes]:
        size = self.stat().st_size

        def piece(offset: int) -> bytes:
            return self.read(offset, min(REQUEST_BYTES, size - offset), whole=size <= REQUEST_BYTES)

        return threaded_map(piece, range(0, size, REQUEST_BYTES), LARGE_READS_IN_FLIGHT)

    def download(self) -> IO[bytes]:
        """To a file without a name, which not even a kill leaves behind."""
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(tempfile.TemporaryFile())
            file.writelines(self.pieces())
            file.seek(0)
            undo.pop_all()
        return file

    def open(self, mode: str = "rb", buffering: int = REQUEST_BYTES) -> IO[bytes]:
        assert mode == "rb"
        return io.BufferedReader(_UrlFile(self), max(buffering, 1))

    def refuse_if_read_only(self, flag: str) -> None:
        if self.scheme not in _WRITABLE:
            raise InputError(
                f"{flag} {self} can only be read. Name a folder, or a URL in S3, GCS or Azure."
            )

    def write_bytes(self, data: bytes) -> None:
        self._ask("pipe_file", data)

    def upload(self, file: IO[bytes]) -> None:
        # Outside Linux, opening it by that name shares its offset, which a failed try has moved.
        request(
            self.text, "put_file", descriptor_path(file), self._sent, before=lambda: file.seek(0)
        )

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a try whose reply was lost has removed it
            self._ask("rm_file")

    def remove_all(self) -> None:
        list(threaded_map(lambda name: (self / name).unlink(), self.find(), SMALL_READS_IN_FLIGHT))


class _UrlFile(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self._url, self._size, self._place = url, url.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self._size - self._place), 0)
        memoryview(buffer).cast("B")[:length] = self._url.read(self._place, length)
        self._place += length
        return length


Location = Path | Url


def descriptor_path(file: IO[bytes]) -> str:
    """A path by which this process can open it again."""
    return f"/dev/fd/{file.fileno()}"


def is_url(place: object) -> bool:
    return bool(_URL.match(str(place)))


def storage_path(text: str) -> Location:
    """For text that `given` has passed."""
    return Url(text) if is_url(text) else Path(text)


def parse_location(place: object) -> Location:
    """What a user named. A URL with credentials is refused, so nothing can ever record them."""
    if isinstance(place, Url):
        return place
    if (inner := getattr(place, "path", None)) and isinstance(inner, Url):  # a store
        return inner
    text = os.fspath(place) if isinstance(place, os.PathLike) else str(place)
    text = _THROUGH_PATH.sub(r"\1://", text)
    if not is_url(text):
        return Path(text)
    scheme, _, rest = text.partition("://")
    scheme, host = scheme.lower(), rest.partition("/")[0]
    if scheme == "file":
        return Path(urllib.parse.unquote(rest.removeprefix("localhost")))
    if "::" in text.replace(host, "", 1) or not host:
        raise InputError(f"a URL has one scheme and then a host or bucket, as in {scheme}://name.")
    signed = re.search(r"\?.*=" if scheme not in HTTP else r"\?", rest)
    if signed or _PASSWORD.match(rest) or ("@" in host and scheme not in _AZURE):
        raise InputError(
            f"a {scheme} URL has credentials or a query, which would end up in manifests and "
            "results. Put them in the environment, such as AWS_ACCESS_KEY_ID, or in ~/.netrc."
        )
    rest = urllib.parse.unquote(rest) if scheme in HTTP else rest
    return Url(f"{scheme}://{rest.rstrip('/')}")
