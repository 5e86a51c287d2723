"""Measuring the latency and bandwidth between ranks, as each update method meets them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ppa.jobs.scaling.communication import BUCKET_BYTES
from ppa.tabular import Row

_MIN_BYTES, _REPEATS = 2**20, 5


def _median_seconds(
    exchange: Callable[[torch.Tensor], None], size: int, device: torch.device
) -> float:
    data, times = torch.zeros(size // 4, device=device), []
    for _ in range(1 + _REPEATS * (1 if size > _MIN_BYTES else 8)):
        started = time.perf_counter()
        exchange(data)
        data[0].item()  # waits for a GPU
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _round_trip(data: torch.Tensor) -> None:
    if dist.get_rank() == 0:
        dist.recv(data, 1)
        data += data
        dist.send(data, 1)
    elif dist.get_rank() == 1:
        dist.send(data, 0)
        dist.recv(data, 0)


def probe_link(method: str, gradient_bytes: int, device: torch.device) -> Row:
    """Time a tiny and a large exchange, and solve the communication model for its constants."""
    ranks, size = dist.get_world_size(), min(max(gradient_bytes, _MIN_BYTES), 2 * BUCKET_BYTES)
    exchange: Callable[[torch.Tensor], Any] = _round_trip
    hops, moved = 2, 2.0 * size
    if method == "allreduce":
        size = min(size, BUCKET_BYTES)
        exchange, hops, moved = dist.all_reduce, 2 * (ranks - 1), 2 * (ranks - 1) * size / ranks
    least, full = (_median_seconds(exchange, it, device) for it in (4 * ranks, size))
    bandwidth = moved / max(full - least, full / 10)
    return {"method": method, "latency_s": least / hops, "bytes_per_s": bandwidth}
