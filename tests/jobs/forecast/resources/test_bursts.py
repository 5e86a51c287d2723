"""Reading a rank's resource use, and telling its bursts from idle time."""

import socket
import sys
import time

import numpy as np
import pytest
import torch

from ppa.jobs.forecast.resources.bursts import ResourceReading, burst_figures
from ppa.jobs.forecast.resources.monitor import memory_meter, monitor_resources

approx = pytest.approx


def test_bursts_are_told_from_idle_time_at_uneven_intervals():
    def at(ms):
        """Steps of 100 ms: 70 of compute on two cores, then 20 of sending at 1 GB/s."""
        steps, within = divmod(ms, 100)
        busy, sending = 70 * steps + min(within, 70), 20 * steps + np.clip(within - 70, 0, 20)
        return ResourceReading(
            ms / 1e3, busy / 1e3, busy / 500, 9e8 if 30 < within < 60 else 1e8, sending * 1e6, 0
        )

    moments = np.linspace(0, 1, 1001) ** 1.3 * 500
    wanted = [[70, 30, 2], [30, 70, 9e8], [20, 80, 1e9], [0, 100, 0]]
    assert burst_figures(list(map(at, moments)), 5) == approx(np.array(wanted), rel=0.04)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP_INFO")
def test_the_monitor_sees_real_bytes_memory_and_rest():
    cpu = torch.device("cpu")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as ours,
        server.accept()[0] as theirs,
        monitor_resources(cpu, memory_meter(cpu)) as readings,
    ):
        while not readings:
            time.sleep(0.01)
        ours.sendall(bytes(50_000))
        held, _ = torch.empty(10**7), theirs.recv(50_000, socket.MSG_WAITALL)
        time.sleep(0.3)
    at, busy, _, memory, sent, received = np.subtract(readings[-1], readings[0])
    assert (memory, sent, received) == approx((held.nbytes, 50_000, 50_000), rel=0.05)
    assert busy < at / 4
