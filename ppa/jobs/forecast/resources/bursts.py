"""Sums up a rank's CPU, memory and network use: time high, time low, and level when high."""

from typing import Any, NamedTuple

import numpy as np

RESOURCES = {"compute": "cores", "memory": "bytes", "sent": "bytes/s", "received": "bytes/s"}
"""With the units of their amounts."""
BURST_FIGURES = ("burst_ms", "idle_ms", "amount")
NOISE_FLOORS = np.array([[1, 1, 0.05], [1, 1, 1e6], [1, 1, 1e6], [1, 1, 1e6]])
"""The least that can be told from nothing. Errors are relative to a figure plus its floor."""


class ResourceReading(NamedTuple):
    """One reading of a rank's clocks, memory and sockets. All but memory are running totals."""

    at_s: float
    busy_s: float
    cpu_s: float
    memory_bytes: float
    sent_bytes: float
    received_bytes: float


def burst_figures(readings: list[ResourceReading], steps: int) -> Any:
    """An array of resources × figures, for one of the `steps` that the readings cover.

    Compute bursts while it is busy most of the time, and the others while above their own mean.
    """
    table = np.array(readings)
    seconds, *changes = np.diff(table, axis=0).T
    busy, cores, _, sent, received = changes / seconds
    levels = [cores, (table[1:, 3] + table[:-1, 3]) / 2, sent, received]
    bursts = [busy > 0.5, *(it > np.average(it, weights=seconds) for it in levels[1:])]
    found = []
    for level, burst in zip(levels, bursts, strict=True):
        amount = np.average(level[burst], weights=seconds[burst]) if burst.any() else 0
        found.append([*(1000 * seconds[it].sum() / steps for it in (burst, ~burst)), amount])
    return np.maximum(found, 0)
