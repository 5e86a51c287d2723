"""The page faults of a training step on a CPU, which are timed apart from its kernels.

glibc hands the top of its heap back to the system when a step frees its tensors, and the next step
faults those pages in again. Which kernel pays is chance, so kernels are timed on resident pages.
"""

import contextlib
import mmap
import resource
import statistics
import time
from collections.abc import Iterator

import torch

from ppa.jobs.forecast.work import MAPPED_BYTES

_HOLE_BYTES, _HOLES = MAPPED_BYTES - 2**18, 10
_PROBE_BYTES, _TENSOR_BYTES = 2**26, 2**20


def _block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def resident_heap(device: torch.device) -> Iterator[None]:
    """Keep free, resident memory in the heap, in holes too small for a tensor that is mapped."""
    blocks = []
    if device.type == "cpu":
        _block(_HOLE_BYTES + 2**16)  # once it has freed a mapped block, glibc maps no smaller one
        blocks = sorted((_block(_HOLE_BYTES) for _ in range(2 * _HOLES)), key=torch.Tensor.data_ptr)
    for hole in range(len(blocks) // 2):  # every other block stays, untouched, to part the holes
        blocks.pop(hole).zero_()
    yield


def _allocator_returns_pages() -> bool:
    """Whether a freed block's pages fault again. With tcmalloc, for one, they don't."""
    for _ in range(3):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        _block(2**28)[:: 2**20].zero_()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults >= 100


def refault_us_per_byte() -> float:
    """The cost of handing pages back, and of then faulting them in as kernels write tensors."""
    if not _allocator_returns_pages():
        return 0
    region = mmap.mmap(-1, _PROBE_BYTES, flags=mmap.MAP_PRIVATE)
    tensors = torch.frombuffer(region, dtype=torch.float32).view(-1, _TENSOR_BYTES // 4).unbind()

    def write_s(hand_back: bool) -> float:
        started = time.perf_counter()
        if hand_back:
            region.madvise(mmap.MADV_DONTNEED)
        for it in tensors:
            it.fill_(1)
        return time.perf_counter() - started

    extra_s = statistics.median(write_s(True) - write_s(False) for _ in range(5))
    return max(1e6 * extra_s / _PROBE_BYTES, 0)
