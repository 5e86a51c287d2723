"""Connecting to a Ray cluster, or starting a local one that contacts no other machine."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ppa.errors import InputError, import_extra

LOCAL = "local"
_CONNECT_S, _OBJECT_STORE_BYTES = 10, 256 * 2**20


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    return import_extra("ray", "ray")


@contextlib.contextmanager
def private_node_options() -> Iterator[dict[str, Any]]:
    """Gives the options for nodes that listen only on loopback, and that look for no cloud.

    Even with the dashboard and usage reports off, Ray starts the dashboard's process, which asks
    the clouds' metadata addresses where it is. So does counting TPUs.
    """
    _import_ray()
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),  # on Linux too
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield {
            "include_dashboard": False,
            "resources": {"TPU": 0},
            "object_store_memory": _OBJECT_STORE_BYTES,
        }


def _require_listener(address: str) -> None:
    """Fail at once if nothing listens at the address, where Ray would keep trying for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdigit() and int(port) < 2**16):
        raise InputError(f'--ray takes local, auto or HOST:PORT, not "{address}".')
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address}: {error.strerror or error}. Start one, or pass "
            "--ray local."
        ) from None


@contextlib.contextmanager
def connect_to_ray(address: str, cpus: int) -> Iterator[Any]:
    """Gives the `ray` module. A connection that the caller has made is used, and left open."""
    ray = _import_ray()
    if ray.is_initialized():
        yield ray
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints of lost workers
        options = {}
        if address == LOCAL:
            options = stack.enter_context(private_node_options()) | {"num_cpus": cpus}
        elif address != "auto":
            _require_listener(address)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"--ray {address} can't be used: {error}") from None
        yield ray
