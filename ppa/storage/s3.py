"""Reading from S3 with little CPU time.

botocore spends milliseconds under the GIL on each request, which would hold a process to a few
hundred objects a second. So only a bucket's first read goes through it, and settles the endpoint,
the region and the headers. Later reads repeat that request for other keys, over the same
connections.
"""

import contextlib
import contextvars
import hashlib
import hmac
import inspect
import re
import time
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from ppa.errors import import_extra

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/]*)/s3/aws4_request,")
_KEPT = re.compile(r"user-agent|x-amz-(request-payer|expected-.*|server-side-.*)")
_NO_BODY = hashlib.sha256().hexdigest()

_sent = contextvars.ContextVar[list[Any]]("sent")


class StatusError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"the server replied with status {status}")
        self.status = status


def signed(
    url: str, headers: Mapping[str, str], keys: Any, region: str, moment: str
) -> dict[str, str]:
    """A GET's headers under AWS's Signature Version 4. Their names are in lower case."""
    _, _, host, path = url.split("/", 3)
    sent = {**headers, "host": host, "x-amz-content-sha256": _NO_BODY, "x-amz-date": moment}
    sent |= {"x-amz-security-token": keys.token} if keys.token else {}
    names = sorted(sent.keys() - {"user-agent"})
    lines = "".join(f"{name}:{sent[name]}\n" for name in names)
    request = f"GET\n/{path}\n\n{lines}\n{';'.join(names)}\n{_NO_BODY}"
    scope, key = f"{moment[:8]}/{region}/s3/aws4_request", f"AWS4{keys.secret_key}".encode()
    digest = hashlib.sha256(request.encode()).hexdigest()
    for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{digest}"):
        key = hmac.digest(key, text.encode(), "sha256")
    proof = f"{keys.access_key}/{scope}, SignedHeaders={';'.join(names)}, Signature={key.hex()}"
    return sent | {"authorization": f"AWS4-HMAC-SHA256 Credential={proof}"}


@dataclass(frozen=True)
class _Pattern:
    base: str
    headers: dict[str, str]
    region: str | None
    """None if requests are not signed."""
    credentials: Any
    session: Any


class Gets:
    """One bucket's, on its file system's event loop."""

    def __init__(self, system: Any) -> None:
        self._system, self._pattern = system, cast(_Pattern | None, None)
        self._may_repeat = True
        # With more than one connection allowed, a newer s3fs first asks for the object's size.
        can_split = "max_concurrency" in inspect.signature(system._cat_file).parameters
        self._options = {"max_concurrency": 1} if can_split else {}
        self._request = import_extra("botocore.awsrequest", "s3").AWSPreparedRequest
        events = system.s3.meta.events
        events.register(
            "before-send.s3.GetObject", lambda request, **_: _sent.get([]).append(request)
        )

    async def get(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        path = urllib.parse.quote(url.split("/", 3)[3], "/~")
        span = {} if start is None or end is None else {"range": f"bytes={start}-{end - 1}"}
        pattern = self._pattern
        if pattern and (data := await self._repeat(pattern, path, span)) is not None:
            return data
        sent: list[Any] = []
        _sent.set(sent)
        data = await self._system._cat_file(url, start=start, end=end, **self._options)
        self._may_repeat &= not pattern  # botocore got through where the repetition did not
        self._pattern = self._learnt(sent[-1], path) if sent and self._may_repeat else None
        return bytes(data)

    async def _repeat(self, pattern: _Pattern, path: str, span: dict[str, str]) -> bytes | None:
        """None if it was turned down, which botocore may be able to mend or to explain."""
        url, headers = pattern.base + path, pattern.headers | span
        if pattern.region is not None:
            keys = await pattern.credentials.get_frozen_credentials()
            moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            headers = signed(url, headers, keys, pattern.region, moment)
        reply = await pattern.session.send(self._request("GET", url, headers, None, False))
        if reply.status_code in (408, 429) or reply.status_code >= 500:
            raise StatusError(reply.status_code)
        return bytes(await reply.content) if reply.status_code in (200, 206) else None

    def _learnt(self, request: Any, path: str) -> _Pattern | None:
        """Nothing from a request of another kind, or from a botocore that is built otherwise."""
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
        }
        scope, client = _SCOPE.match(headers.get("authorization", "")), self._system.s3
        if request.url.endswith(f"/{path}") and (scope or "authorization" not in headers):
            kept = {name: value for name, value in headers.items() if _KEPT.fullmatch(name)}
            with contextlib.suppress(AttributeError):
                inner = client._get_credentials(), client._endpoint.http_session
                return _Pattern(request.url.removesuffix(path), kept, scope and scope[1], *inner)
        return None
