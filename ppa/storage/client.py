"""Requests to servers, through fsspec, retried until they succeed or $PPA_PATIENCE runs out."""

import asyncio
import concurrent.futures
import errno
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ppa.errors import InputError, ReadError, import_extra
from ppa.units import format_time, parse_time

HTTP = ("http", "https")
S3 = ("s3", "s3a")
AZURE = ("az", "abfs", "abfss")

_PATIENCE, _WARN_AFTER_S = "120s", 10.0
_IN_PARTS = ("find", "ls", "put_file")
"""Methods that send many requests. Each is also retried alone, or a long one might never end."""
_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_PROFILE",
    "AWS_ACCESS_KEY_ID",
)
_SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_TRANSIENT_CODES = re.compile("RequestTimeout|IncompleteBody|Throttling.*|IDPCommunicationError")
"""With status 400: a slow sender, or a token service that is busy or can't reach its provider."""
_NO_ACCESS = re.compile("Credential|Profile|SSO|Token|Login")
"""In the names of botocore's errors for credentials that only the user can mend."""
_NO_CREDENTIALS = "NoCredentialsError"
_MIN_ATTEMPTS, _FIRST_BACKOFF_S = 3, 0.1

_clients: dict[tuple[object, ...], Any] = {}
_locks: dict[int, threading.Lock] = {}
_warned_at = [0.0]
_answered: set[tuple[object, ...]] = set()
"""The servers, with their choice of credentials, that have answered this process or its parent."""


class ShortReadError(Exception):
    """A reply had fewer bytes than were asked for."""


class ReadCancelledError(ReadError):
    """A read was given up, since nobody waits for its result any more."""


class AccessDeniedError(InputError):
    """The server refused access, or there are no credentials to offer it."""


def patience_s() -> float:
    try:
        return parse_time(os.environ.get("PPA_PATIENCE") or _PATIENCE)
    except ValueError as error:
        raise InputError(f"PPA_PATIENCE {error}.") from None


def _connect(url: str, in_parts: bool) -> Any:
    """Make the fsspec file system for a URL."""
    scheme, stall_s = url.partition(":")[0], min(max(patience_s() / 6, 0.5), 30)
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if scheme in S3:
        return import_extra("ppa.storage.s3", "s3").connect(scheme, options, stall_s, in_parts)
    if scheme in HTTP:
        aiohttp = import_extra("aiohttp", "s3")
        timeout = aiohttp.ClientTimeout(sock_connect=stall_s, sock_read=stall_s)
        # `trust_env` brings proxies, and passwords from ~/.netrc.
        options |= {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        return import_extra("fsspec", "s3").url_to_fs(url, **options)[0]
    except (ImportError, ValueError) as error:
        raise InputError(f"{url} can't be opened: {_redacted(error)}.") from None


def _server(url: str) -> tuple[object, ...]:
    scheme, _, host = url.split("/", 3)[:3]
    return scheme, host, *map(os.environ.get, _ENDPOINT_VARIABLES)


def _send(url: str, method: str, arguments: Any, options: Any, stop: Future[None]) -> Any:
    """Make one attempt, which returns at once on Ctrl-C or when `stop` finishes."""
    # Each process makes its own clients. A fork keeps its parent's: closing them would hang.
    key = os.getpid(), method in _IN_PARTS, (server := _server(url))
    try:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            client = _clients.get(key) or _clients.setdefault(key, _connect(url, key[1]))
        if client.async_impl:
            quick = method == "cat_file" and hasattr(client, "bucket_reader")
            call = client.bucket_reader.get if quick else getattr(client, f"_{method}")
            pending = asyncio.run_coroutine_threadsafe(call(*arguments, **options), client.loop)
            try:
                concurrent.futures.wait([pending, stop], None, concurrent.futures.FIRST_COMPLETED)
                if not pending.done():
                    raise ReadCancelledError(f"the request for {url} was given up.")
                reply = pending.result()
            finally:
                pending.cancel()
        else:
            reply = getattr(client, method)(*arguments, **options)
    except Exception as error:
        if type(error).__name__ == _NO_CREDENTIALS:  # a client looks for them only once
            _clients.pop(key, None)
        raise
    _answered.add(server)
    return reply


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _classify(error: BaseException) -> str:
    """Classify a failure as "transient", "denied", "missing" or "permanent".

    The root cause decides, since fsspec reports some failures of a server as missing files.
    """
    *_, first = causes = list(_causes(error))
    for cause in causes:
        reply = getattr(cause, "response", None)
        reply = reply if isinstance(reply, dict) else {}
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        status = status or getattr(cause, "status", None)
        if isinstance(status, int) and status >= 300:
            transient = _TRANSIENT_CODES.fullmatch(reply.get("Error", {}).get("Code") or "")
            if transient or status in (408, 429) or status >= 500:
                return "transient"
            return {401: "denied", 403: "denied", 404: "missing"}.get(status, "permanent")
    if isinstance(first, FileNotFoundError):
        return "missing"
    kind = type(first).__name__
    if kind == "CredentialRetrievalError":  # from the program or the service that issues them
        return "transient"
    if isinstance(first, PermissionError) or _NO_ACCESS.search(kind):
        return "denied"
    mistaken = isinstance(first, ValueError | TypeError | NotImplementedError) or "Param" in kind
    return "permanent" if mistaken else "transient"


def _redacted(error: BaseException) -> str:
    """The root cause's message, without the credentials that it may quote."""
    *_, first = _causes(error)
    message = _SECRET_IN_URL.sub("", str(first) or type(first).__name__)
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            message = message.replace(value, "***")
    return " ".join(message.split()).rstrip(".")[:300]


def _user_error(url: str, error: BaseException, tries: int) -> Exception:
    fault, message = _classify(error), _redacted(error)
    if fault == "missing":
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if fault == "denied":
        where = "~/.netrc" if url.startswith(HTTP) else "the environment, such as AWS_PROFILE"
        return AccessDeniedError(
            f"{url}: access was refused ({message}). Check the credentials in {where}."
        )
    if fault == "permanent":
        return ReadError(
            f"{url}: the request was rejected ({message}). Check the URL and its server."
        )
    return ReadError(
        f"{url}: {tries} tries failed, the last with: {message}. Check the server and the network, "
        f"or raise PPA_PATIENCE, which is {format_time(patience_s())}."
    )


def request(
    url: str,
    method: str,
    *arguments: Any,
    check: Callable[[Any], None] = lambda reply: None,
    before: Callable[[], object] = lambda: None,
    stop: Future[None] | None = None,
    **options: Any,
) -> Any:
    """Call a method of the fsspec file system that has `url`, with retries.

    `before` runs before each attempt, `check` may reject its reply, and finishing `stop` cancels.
    A missing object is a `FileNotFoundError`. No other failure is an `OSError`, so that an outage
    is never taken for a damaged file.
    """
    tenacity, ended = import_extra("tenacity", "s3"), stop or Future()

    def attempt() -> Any:
        if ended.done():
            raise ReadCancelledError(f"the request for {url} was given up.")
        before()
        check(reply := _send(url, method, arguments, options, ended))
        return reply

    def is_transient(error: BaseException) -> bool:
        if type(error).__name__ == _NO_CREDENTIALS:
            # A busy metadata service looks the same as having none, which is told without delay.
            tries = retrying.statistics["attempt_number"]
            return _server(url) in _answered or tries < _MIN_ATTEMPTS
        ours = isinstance(error, InputError | ReadError) or not isinstance(error, Exception)
        return not ours and _classify(error) == "transient"

    def warn(state: Any) -> None:
        if state.seconds_since_start > _WARN_AFTER_S < time.monotonic() - _warned_at[0]:
            _warned_at[0], message = time.monotonic(), _redacted(state.outcome.exception())
            logging.getLogger("ppa").warning("%s: %s. Still trying.", url, message)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_random_exponential(multiplier=_FIRST_BACKOFF_S, max=10),
        stop=tenacity.stop_after_delay(patience_s()) & tenacity.stop_after_attempt(_MIN_ATTEMPTS),
        sleep=lambda seconds: concurrent.futures.wait([ended], seconds),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except (InputError, ReadError):
        raise
    except Exception as error:
        failure = _user_error(url, error, retrying.statistics["attempt_number"])
    raise failure  # outside the handler, so that no traceback shows the library's own words
