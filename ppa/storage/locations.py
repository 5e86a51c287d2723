"""Turning what users and callers name into local paths and URLs."""

import os
import re
import urllib.parse
from pathlib import Path

from ppa.errors import InputError
from ppa.storage.client import AZURE, HTTP
from ppa.storage.local import LocalPath
from ppa.storage.url import Url as Url

Location = Path | Url
"""Where a file or folder is. `storage_path` gives either kind the same methods."""

_URL = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+.-]+://", re.I)
_COLLAPSED_BY_PATHLIB = re.compile(r"^(s3|gs|az|https?):/(?!/)")
_PASSWORD = re.compile(r"[^/]*:(?!\d+/)[^@]*@")


def is_url(place: object) -> bool:
    return bool(_URL.match(str(place)))


def storage_path(place: str | Location) -> LocalPath | Url:
    """The `StoragePath` of a location, or of text that `parse_location` has accepted."""
    return Url(text) if is_url(text := str(place)) else LocalPath(text)


def parse_location(place: object) -> Location:
    """Parse a path or URL from a user. Credentials in it are refused, so none is ever recorded."""
    if isinstance(place, Url):
        return place
    if (inner := getattr(place, "path", None)) and isinstance(inner, Url):  # a store
        return inner
    text = os.fspath(place) if isinstance(place, os.PathLike) else str(place)
    text = _COLLAPSED_BY_PATHLIB.sub(r"\1://", text)
    if not is_url(text):
        return Path(text)
    scheme, _, rest = text.partition("://")
    scheme, host = scheme.lower(), rest.partition("/")[0]
    if scheme == "file":
        return Path(urllib.parse.unquote(rest.removeprefix("localhost")))
    if "::" in text.replace(host, "", 1) or not host:
        raise InputError(f"a URL has one scheme and then a host or bucket, as in {scheme}://name.")
    signed = re.search(r"\?.*=" if scheme not in HTTP else r"\?", rest)
    if signed or _PASSWORD.match(rest) or ("@" in host and scheme not in AZURE):
        raise InputError(
            f"a {scheme} URL has credentials or a query, which would end up in manifests and "
            "results. Put them in the environment, such as AWS_ACCESS_KEY_ID, or in ~/.netrc."
        )
    rest = urllib.parse.unquote(rest) if scheme in HTTP else rest
    return Url(f"{scheme}://{rest.rstrip('/')}")
