"""One request to a server, through fsspec, tried until it succeeds or patience runs out."""

import asyncio
import concurrent.futures
import contextlib
import datetime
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
from ppa.storage.s3 import Gets
from ppa.units import format_time, parse_time

HTTP = ("http", "https")
S3 = ("s3", "s3a")
AZURE = ("az", "abfs", "abfss")
CONNECTIONS = 64

_PATIENCE, _QUIET_S = "120s", 10.0
_IN_PARTS = ("find", "ls", "put_file")
"""Each part of these is also tried again by itself, or a long one might never get through."""
_CHOICE_OF_SERVER = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_ACCESS_KEY_ID")
_SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_PASSING_CODES = re.compile("RequestTimeout|IncompleteBody|Throttling.*|IDPCommunicationError")
"""With status 400: a slow sender, or a token service that is busy or can't reach its provider."""
_NO_ACCESS = re.compile("Credential|Profile|SSO|Token|Login")
"""In the names of botocore's errors for credentials that only the user can mend."""
_NO_CREDENTIALS = "NoCredentialsError"
_LEAST_TRIES = 3

_clients: dict[tuple[object, ...], Any] = {}
_locks: dict[int, threading.Lock] = {}
_warned_at = [0.0]
_answered: set[tuple[object, ...]] = set()
"""The servers, with their choice of credentials, that have answered this process or its parent."""


class ShortReadError(Exception):
    """Fewer bytes came than were asked for."""


class ReadCancelledError(ReadError):
    """Nobody waits for the reply any more."""


class AccessDeniedError(InputError):
    """The server refused access, or there are no credentials to offer it."""


def patience_s() -> float:
    try:
        return parse_time(os.environ.get("PPA_PATIENCE") or _PATIENCE)
    except ValueError as error:
        raise InputError(f"PPA_PATIENCE {error}.") from None


def _options(scheme: str, in_parts: bool) -> dict[str, Any]:
    stall_s = min(max(patience_s() / 6, 0.5), 30)
    if scheme in HTTP:
        timeout = import_extra("aiohttp", "s3").ClientTimeout(
            sock_connect=stall_s, sock_read=stall_s
        )
        # `trust_env` brings proxies, and passwords from ~/.netrc.
        return {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": True}}
    if scheme not in S3:
        return {}
    import_extra("s3fs", "s3")
    config = {
        "connect_timeout": stall_s,
        "read_timeout": stall_s,
        "max_pool_connections": CONNECTIONS,
        "retries": {"mode": "standard", "total_max_attempts": 5 if in_parts else 1},
    }
    own = import_extra("fsspec.config", "s3").conf.get(scheme, {}).get("config_kwargs", {})
    return {"config_kwargs": config | own}


def _moment(text: Any) -> Any:
    """botocore's own parsing of dates takes most of the time of a listing."""
    with contextlib.suppress(TypeError, ValueError):
        return datetime.datetime.fromisoformat(text)
    return import_extra("botocore.utils", "s3").parse_timestamp(text)


def _server(url: str) -> tuple[object, ...]:
    scheme, _, host = url.split("/", 3)[:3]
    return scheme, host, *map(os.environ.get, _CHOICE_OF_SERVER)


def _client_key(url: str, in_parts: bool) -> tuple[object, ...]:
    return os.getpid(), in_parts, *_server(url)


def _client(url: str, in_parts: bool) -> Any:
    """Each process makes its own. A fork keeps its parent's unused: closing them would hang."""
    scheme, process, key = url.partition(":")[0], os.getpid(), _client_key(url, in_parts)
    with _locks.setdefault(process, threading.Lock()):
        if key not in _clients:
            options = _options(scheme, in_parts)
            try:
                made, _ = import_extra("fsspec", "s3").url_to_fs(
                    url, skip_instance_cache=True, use_listings_cache=False, **options
                )
            except (ImportError, ValueError) as error:
                raise InputError(f"{url} can't be opened: {_scrubbed(error)}.") from None
            if scheme in S3:
                made.retries = 1
                made.connect()  # or the first requests would each make a client
                made.gets = Gets(made)
                parsers = made.session.get_component("response_parser_factory")
                parsers.set_parser_defaults(timestamp_parser=_moment)
            _clients[key] = made
        return _clients[key]


def _forget_client(url: str, in_parts: bool) -> None:
    with _locks.setdefault(os.getpid(), threading.Lock()):
        _clients.pop(_client_key(url, in_parts), None)


def _send(url: str, method: str, arguments: Any, options: Any, stop: Future[None]) -> Any:
    client = _client(url, method in _IN_PARTS)
    if not client.async_impl:
        return getattr(client, method)(*arguments, **options)
    quick = method == "cat_file" and hasattr(client, "gets")
    call = client.gets.get if quick else getattr(client, f"_{method}")
    reply = asyncio.run_coroutine_threadsafe(call(*arguments, **options), client.loop)
    try:
        concurrent.futures.wait([reply, stop], return_when=concurrent.futures.FIRST_COMPLETED)
        if not reply.done():
            raise ReadCancelledError(f"the request for {url} was given up.")
        return reply.result()
    finally:
        reply.cancel()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _fault(error: BaseException) -> str:
    """By the first cause, since fsspec reports some failures of a server as missing files."""
    *_, first = causes = list(_causes(error))
    for cause in causes:
        reply = getattr(cause, "response", None)
        reply = reply if isinstance(reply, dict) else {}
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        status = status or getattr(cause, "status", None)
        if isinstance(status, int) and status >= 300:
            passes = _PASSING_CODES.fullmatch(reply.get("Error", {}).get("Code") or "")
            if passes or status in (408, 429) or status >= 500:
                return "passing"
            return {401: "denied", 403: "denied", 404: "missing"}.get(status, "lasting")
    if isinstance(first, FileNotFoundError):
        return "missing"
    kind = type(first).__name__
    if kind == "CredentialRetrievalError":  # from the program or the service that issues them
        return "passing"
    if isinstance(first, PermissionError) or _NO_ACCESS.search(kind):
        return "denied"
    mistaken = isinstance(first, ValueError | TypeError | NotImplementedError) or "Param" in kind
    return "lasting" if mistaken else "passing"


def _scrubbed(error: BaseException) -> str:
    """A server's or a library's words, which may quote credentials."""
    *_, first = _causes(error)
    said = _SECRET_IN_URL.sub("", str(first) or type(first).__name__)
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            said = said.replace(value, "***")
    return " ".join(said.split()).rstrip(".")[:300]


def _failure(url: str, error: BaseException, tries: int) -> Exception:
    fault, said = _fault(error), _scrubbed(error)
    if fault == "missing":
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if fault == "denied":
        where = "~/.netrc" if url.startswith(HTTP) else "the environment, such as AWS_PROFILE"
        return AccessDeniedError(
            f"{url}: access was refused ({said}). Check the credentials in {where}."
        )
    if fault == "lasting":
        return ReadError(f"{url}: the request was rejected ({said}). Check the URL and its server.")
    return ReadError(
        f"{url}: {tries} tries failed, the last with: {said}. Check the server and the network, "
        f"or raise PPA_PATIENCE, which is {format_time(patience_s())}."
    )


def request(
    url: str, method: str, *arguments: Any, check: Callable[[Any], None] = lambda reply: None,
    before: Callable[[], object] = lambda: None, stop: Future[None] | None = None, **options: Any,
) -> Any:  # fmt: skip
    """Call a method of the file system that has `url`. Finishing `stop` gives the request up.

    A missing object is a `FileNotFoundError`. No other failure is an `OSError`, so that an outage
    is never taken for a damaged file.
    """
    tenacity, ended = import_extra("tenacity", "s3"), stop or Future()

    def attempt() -> Any:
        if ended.done():
            raise ReadCancelledError(f"the request for {url} was given up.")
        before()
        try:
            reply = _send(url, method, arguments, options, ended)
        except Exception as error:
            if type(error).__name__ == _NO_CREDENTIALS:  # a client looks for them only once
                _forget_client(url, method in _IN_PARTS)
            raise
        _answered.add(_server(url))
        check(reply)
        return reply

    def may_pass(error: BaseException) -> bool:
        if type(error).__name__ == _NO_CREDENTIALS:
            # A busy metadata service looks the same as having none, which is told without delay.
            tries = retrying.statistics["attempt_number"]
            return _server(url) in _answered or tries < _LEAST_TRIES
        ours = isinstance(error, InputError | ReadError) or not isinstance(error, Exception)
        return not ours and _fault(error) == "passing"

    def warn(state: Any) -> None:
        if state.seconds_since_start > _QUIET_S < time.monotonic() - _warned_at[0]:
            _warned_at[0], said = time.monotonic(), _scrubbed(state.outcome.exception())
            logging.getLogger("ppa").warning("%s: %s. Still trying.", url, said)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=10),
        stop=tenacity.stop_after_delay(patience_s()) & tenacity.stop_after_attempt(_LEAST_TRIES),
        sleep=lambda seconds: concurrent.futures.wait([ended], seconds),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except (InputError, ReadError):
        raise
    except Exception as error:
        failure = _failure(url, error, retrying.statistics["attempt_number"])
    raise failure  # outside the handler, so that no traceback shows the library's own words
