"""Reads a rank's resource use every millisecond, from inside it, where the clocks are exact."""

import contextlib
import ctypes
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator

import psutil
import torch

from ppa.jobs.forecast.resources.bursts import ResourceReading

_INTERVAL_S = 0.001
_TCP_INFO = struct.Struct("120x2Q")
"""Linux's `tcp_info`, as far as `tcpi_bytes_acked` and `tcpi_bytes_received`."""
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, which describes the heap."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def memory_meter(device: torch.device) -> Callable[[], int]:
    """A reader of the bytes in use. The RSS only stands in, since it hardly falls within a step."""
    if device.type == "cuda":
        return lambda: torch.cuda.memory_allocated(device)
    # Unlike CDLL, PyDLL keeps the GIL, and winning that back would delay the reading.
    if (mallinfo := getattr(ctypes.PyDLL(None), "mallinfo2", None)) is None:
        process = psutil.Process()
        return lambda: process.memory_info().rss
    mallinfo.restype = _MallInfo
    return lambda: int((it := mallinfo()).uordblks + it.hblkhd)


def _busy_meter(device: torch.device) -> Callable[[], float]:
    """A reader of the seconds for which the GPU's stream has had work, or this thread has run."""
    if device.type != "cuda":
        clock = time.pthread_getcpuclockid(threading.get_ident())
        return lambda: time.clock_gettime(clock)
    stream, last_s, busy_s = torch.cuda.current_stream(device), time.perf_counter(), 0.0

    def read() -> float:
        nonlocal last_s, busy_s
        now_s = time.perf_counter()
        busy_s += 0 if stream.query() else now_s - last_s
        last_s = now_s
        return busy_s

    return read


@contextlib.contextmanager
def monitor_resources(
    device: torch.device, memory: Callable[[], int] = int
) -> Iterator[list[ResourceReading]]:
    """Give a list to which a background thread adds readings until the block ends."""
    readings, done = list[ResourceReading](), False
    busy = _busy_meter(device)

    def sample() -> None:
        while not done:
            infos = [
                it.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size) for it in connections
            ]
            sent, received = map(sum, zip((0, 0), *map(_TCP_INFO.unpack, infos), strict=True))
            cpu_s = time.process_time() - time.thread_time()
            readings.append(
                ResourceReading(time.perf_counter(), busy(), cpu_s, memory(), sent, received)
            )
            time.sleep(_INTERVAL_S)

    with contextlib.ExitStack() as stack:
        own = [it for it in psutil.Process().net_connections("tcp") if it.raddr]
        connections = [stack.enter_context(socket.socket(fileno=os.dup(it.fd))) for it in own]
        (thread := threading.Thread(target=sample)).start()
        try:
            yield readings
        finally:
            done = True
            thread.join()
