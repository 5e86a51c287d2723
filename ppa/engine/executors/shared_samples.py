"""Sends single samples and lists of them from a worker process, with their arrays in shared memory.

Through a pipe, each byte would be copied four times, and twice of those by the training process.
"""

import io
import pickle
import sys
from typing import Any, NamedTuple

import numpy as np

from ppa.engine.batcher import TaskResult
from ppa.engine.buffers import Lend
from ppa.pipeline.kinds import SampleList
from ppa.store.packed import aligned_starts

_MEMORY, _PICKLE = "ppa.memory", "ppa.pickle"
"""The fields of a result that hold the samples on their way."""
_SMALL_BYTES = 32 * 1024
"""A smaller array is copied, so that keeping a sample's labels does not keep a batch's memory."""


class _Pickled(NamedTuple):
    """A pickle without its large arrays, and where each of those lies in the shared memory."""

    data: bytes
    starts: list[int]
    lengths: list[int]


def _tensor(array: Any, kind: type, attributes: dict[str, Any]) -> Any:
    import torch

    tensor: Any = torch.from_numpy(array).as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


class _TensorPickler(pickle.Pickler):
    """Pickles torch's and torchvision's tensors as arrays, whose memory pickle can leave out."""

    def reducer_override(self, value: Any) -> Any:
        torch, library = sys.modules.get("torch"), type(value).__module__.partition(".")[0]
        if torch and library in ("torch", "torchvision") and isinstance(value, torch.Tensor):
            try:
                array = value.as_subclass(torch.Tensor).numpy()
            except (TypeError, RuntimeError):  # it is sparse, needs gradients, or NumPy lacks it
                return NotImplemented
            if array.flags.c_contiguous and type(value) is not torch.nn.Parameter:
                return _tensor, (array, type(value), vars(value))
        return NotImplemented


def pack_samples(result: TaskResult, lend: Lend) -> None:
    """In a worker: move the result's samples and lists into a pickle and one lent array."""
    names = [name for name, value in result.fields.items() if isinstance(value, SampleList)]
    if not (names or result.outputs):
        return
    large: list[memoryview] = []

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < _SMALL_BYTES):
            large.append(buffer.raw())
        return is_small

    file, lists = io.BytesIO(), {name: result.fields[name] for name in names}
    _TensorPickler(file, 5, buffer_callback=is_kept_inside).dump((lists, result.outputs))
    lengths = np.array([len(buffer) for buffer in large], np.int64)
    starts, size = aligned_starts(lengths)
    memory = lend(_MEMORY, (size,), np.dtype(np.uint8))
    for start, buffer in zip(starts.tolist(), large, strict=True):
        memory[start : start + len(buffer)] = buffer
    pickled = _Pickled(file.getvalue(), starts.tolist(), lengths.tolist())
    result.fields |= dict.fromkeys(names) | {_MEMORY: memory, _PICKLE: pickled}
    result.outputs = []


def unpack_samples(result: TaskResult) -> None:
    """In the parent: undo `pack_samples`. The large arrays are views of the shared memory."""
    if pickled := result.fields.pop(_PICKLE, None):
        memory = result.fields.pop(_MEMORY)
        spans = zip(pickled.starts, pickled.lengths, strict=True)
        buffers = [memory[start : start + length] for start, length in spans]
        lists, result.outputs = pickle.loads(pickled.data, buffers=buffers)
        result.fields |= lists
