"""Moves batches to a device. On a CUDA GPU, the copy overlaps with the training step."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch

from ppa.engine.buffers import aligned_memory
from ppa.errors import InputError
from ppa.pytorch.batch_tensors import BatchTensors, dense_parts, to_device
from ppa.store.values import ByteArray

_PORTABLE = 1  # cudaHostRegisterPortable


def resolve_device(name: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"device {name!r} can't be used ({reason}). Leave device out for the CPU."
        ) from None


def _pinned(device: torch.device, size: int) -> memoryview:
    with torch.cuda.device(device):  # or every rank would open a context on GPU 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


def host_allocator(device: torch.device) -> Callable[[int], memoryview]:
    """Allocates batches' memory. For a GPU it is pinned, which saves a thread and a second copy."""
    return functools.partial(_pinned, device) if device.type == "cuda" else aligned_memory


def shared_memory_pinner(device: torch.device) -> Callable[[ByteArray], None] | None:
    """For a GPU, a function that pins in place the memory that worker processes share."""
    return functools.partial(_pin, device) if device.type == "cuda" else None


def _pin(device: torch.device, memory: ByteArray) -> None:
    runtime, address, owner = torch.cuda.cudart(), memory.ctypes.data, os.getpid()  # type: ignore[no-untyped-call]
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE))

    def unpin(_mapping: object) -> None:
        if os.getpid() == owner:
            with torch.cuda.device(device):
                runtime.cudaHostUnregister(address)

    weakref.finalize(memory, unpin, memory.base).atexit = False


def move_batches(batches: Iterable[Any], device: torch.device) -> Generator[Any, None, None]:
    if device.type == "cuda":
        yield from _overlapped(batches, device)
    elif device.type == "cpu":
        yield from batches
    else:
        yield from (to_device(batch, device) for batch in batches)


def _overlapped(batches: Iterable[Any], device: torch.device) -> Generator[Any, None, None]:
    """Copies each batch on a stream of its own, while the caller works on the one before."""
    stream = _copy_stream(device)
    copying: deque[tuple[torch.cuda.Event, Any]] = deque()
    sources: deque[tuple[Any, Any]] = deque()

    def hand_over() -> Any:
        copied, batch = copying.popleft()
        with torch.cuda.device(device):
            consumer = torch.cuda.current_stream(device)
            consumer.wait_event(copied)
            for _, tensor in BatchTensors(batch).found:
                for part in dense_parts(tensor):
                    if part.device == device:
                        part.record_stream(consumer)
        return batch

    try:
        for batch in batches:
            on_host = BatchTensors(batch).found  # now, since a batch's own `to` may work in place
            # Leaving a stream selects the device that was current, which opens a context on it.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                there = to_device(batch, device, non_blocking=True)
                copying.append((stream.record_event(), there))
            # Letting go of a host buffer lets a worker overwrite it, so its copy must be over.
            sources.append((copying[-1][0], on_host))
            with torch.cuda.device(device):
                while len(sources) > 2 or (sources and sources[0][0].query()):
                    sources[0][0].synchronize()
                    sources.popleft()
            if len(copying) > 1:
                yield hand_over()
        if copying:
            yield hand_over()
    finally:
        stream.synchronize()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all epochs, since torch keeps apart the freed memory of each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
