"""Reading from S3 with little CPU time.

Only a bucket's first read goes through botocore's client, which settles the endpoint, the region
and the headers. Later reads repeat that request for other keys, with the client's credentials and
connections. A 110 kB read then takes 0.8 ms of CPU time, where s3fs takes 1.9, and botocore's
signer alone would add 0.15.

obstore 0.12 takes 0.2 ms, but hangs in every forked child of a process that has used it, such as
a DataLoader's worker: its one tokio runtime loses its threads in the fork.
"""

import contextlib
import contextvars
import datetime
import hashlib
import hmac
import inspect
import re
import time
import urllib.parse
from dataclasses import dataclass
from typing import Any

import fsspec
import s3fs
from aiobotocore.httpsession import AIOHTTPSession
from botocore.awsrequest import AWSPreparedRequest
from botocore.utils import parse_timestamp

_REGION = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/]*)/s3/aws4_request,")
_REPEATED_HEADERS = re.compile(r"user-agent|x-amz-(request-payer|expected-.*|server-side-.*)")
_NO_BODY = hashlib.sha256().hexdigest()

_observed = contextvars.ContextVar[dict[str, Any]]("observed")
"""The signer, session and request that botocore last used in this task."""


class _ObservedSession(AIOHTTPSession):  # type: ignore[misc]
    """An aiobotocore HTTP session that records its last request, as a template for GETs."""

    async def send(self, request: Any) -> Any:
        _observed.get({}).update(session=self, request=request)
        return await super().send(request)


class RetryableStatusError(Exception):
    """A reply whose status says that the request may succeed later."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the server replied with status {status}")
        self.status = status


def sign_get(url: str, headers: dict[str, str], keys: Any, region: str, now: str) -> dict[str, str]:
    """Add AWS's Signature Version 4 to a GET's headers, whose names are in lower case."""
    _, _, host, path = url.split("/", 3)
    sent = {**headers, "host": host, "x-amz-content-sha256": _NO_BODY, "x-amz-date": now}
    sent |= {"x-amz-security-token": keys.token} if keys.token else {}
    names = sorted(sent.keys() - {"user-agent"})
    lines = "".join(f"{name}:{sent[name]}\n" for name in names)
    request = f"GET\n/{path}\n\n{lines}\n{';'.join(names)}\n{_NO_BODY}"
    scope, key = f"{now[:8]}/{region}/s3/aws4_request", f"AWS4{keys.secret_key}".encode()
    digest = hashlib.sha256(request.encode()).hexdigest()
    for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"):
        key = hmac.digest(key, text.encode(), "sha256")
    proof = f"{keys.access_key}/{scope}, SignedHeaders={';'.join(names)}, Signature={key.hex()}"
    return sent | {"authorization": f"AWS4-HMAC-SHA256 Credential={proof}"}


@dataclass(frozen=True)
class _GetTemplate:
    """The URL, headers and signer of a successful S3 GET, reused to send others more cheaply."""

    base_url: str
    headers: dict[str, str]
    region: str | None
    """None if requests are not signed."""
    signer: Any
    session: Any

    @classmethod
    def of(cls, key: str, request: Any, signer: Any, session: Any) -> "_GetTemplate | None":
        """None for a request that is addressed or signed in another way."""
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
        }
        region = _REGION.match(headers.get("authorization", ""))
        if not request.url.endswith(f"/{key}") or ("authorization" in headers and not region):
            return None
        kept = {name: value for name, value in headers.items() if _REPEATED_HEADERS.fullmatch(name)}
        return cls(request.url.removesuffix(key), kept, region and region[1], signer, session)

    async def get(self, key: str, span: dict[str, str]) -> bytes | None:
        """None if it was turned down, which botocore may be able to mend or to explain."""
        url, headers = self.base_url + key, self.headers | span
        if self.region is not None:
            keys = (await self.signer.get_auth_instance("s3", self.region, "s3v4")).credentials
            now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            headers = sign_get(url, headers, keys, self.region, now)
        reply = await self.session.send(AWSPreparedRequest("GET", url, headers, None, False))
        if reply.status_code in (408, 429) or reply.status_code >= 500:
            raise RetryableStatusError(reply.status_code)
        return bytes(await reply.content) if reply.status_code in (200, 206) else None


class _BucketReader:
    """Reads one bucket's objects, on the event loop of its s3fs file system."""

    def __init__(self, system: Any) -> None:
        self._system, self._may_repeat = system, True
        self._template: _GetTemplate | None = None
        # With more than one connection allowed, a newer s3fs first asks for the object's size.
        can_split = "max_concurrency" in inspect.signature(system._cat_file).parameters
        self._options = {"max_concurrency": 1} if can_split else {}
        system.s3.meta.events.register(
            "before-sign.s3.GetObject",
            lambda request_signer, **_: _observed.get({}).update(signer=request_signer),
        )

    async def get(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        key, template = urllib.parse.quote(url.split("/", 3)[3], "/~"), self._template
        span = {} if start is None or end is None else {"range": f"bytes={start}-{end - 1}"}
        if template and (data := await template.get(key, span)) is not None:
            return data
        observed: dict[str, Any] = {}
        _observed.set(observed)
        data = await self._system._cat_file(url, start=start, end=end, **self._options)
        # Never again if botocore got through where the repetition did not, or wasn't observed.
        self._may_repeat &= not template and len(observed) == 3
        self._template = _GetTemplate.of(key, **observed) if self._may_repeat else None
        return bytes(data)


def _parse_timestamp(text: Any) -> Any:
    """Parse a date. botocore's own parser would take most of the time of a listing."""
    with contextlib.suppress(TypeError, ValueError):
        return datetime.datetime.fromisoformat(text)
    return parse_timestamp(text)


def connect(scheme: str, options: dict[str, Any], stall_s: float, retries: bool) -> Any:
    """Make the s3fs file system for one bucket, with a `bucket_reader` for quick reads."""
    config = {
        "http_session_cls": _ObservedSession,
        "connect_timeout": stall_s,
        "read_timeout": stall_s,
        "max_pool_connections": 64,
        "retries": {"mode": "standard", "total_max_attempts": 5 if retries else 1},
    }
    config |= fsspec.config.conf.get(scheme, {}).get("config_kwargs", {})
    system = s3fs.S3FileSystem(config_kwargs=config, **options)
    system.retries = 1
    system.connect()  # or the first requests would each make a client
    system.bucket_reader = _BucketReader(system)
    parsers = system.session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=_parse_timestamp)
    return system
