"""A model of gradient communication, which predicts a step on many ranks from one's."""

import math
from dataclasses import dataclass

from ppa.jobs.ranks.trainers import StepTiming

BUCKET_BYTES = 25 * 2**20  # DDP's default
DEFAULT_LATENCY_S = 20e-6


@dataclass(frozen=True)
class NetworkLink:
    """The latency and bandwidth of one hop between ranks."""

    latency_s: float
    bytes_per_s: float
    overlaps: bool
    """Whether transfers overlap compute. Between a CPU's own cores, they don't."""

    def parts_ms(
        self, method: str, ranks: int, size: int, whole: bool = False
    ) -> tuple[float, float]:
        """The latency's and the bandwidth's part of exchanging `size` bytes in 2(n − 1) hops.

        All-reduce cuts `size` into buckets, unless it is to go `whole`.
        """
        messages = 1 if whole or method == "p2p" else bucket_count(size)
        moved = size / ranks if method == "allreduce" else size
        hops = 2 * (ranks - 1)
        return 1000 * hops * messages * self.latency_s, 1000 * hops * moved / self.bytes_per_s


def bucket_count(size: int) -> int:
    return max(math.ceil(size / BUCKET_BYTES), 1)


def predict_step(
    alone: StepTiming, method: str, ranks: int, size: int, link: NetworkLink
) -> StepTiming:
    exposed = total = sum(link.parts_ms(method, ranks, size))
    if method == "allreduce" and link.overlaps:
        # Buckets fill evenly through the backward pass. The first waits for its share of that,
        # and the last for all of it.
        last = total / bucket_count(size)
        exposed = max(total - alone.backward_ms * (1 - 1 / bucket_count(size)), last)
    return alone._replace(step_ms=alone.step_ms + exposed)
