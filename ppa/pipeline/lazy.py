"""Values that may be too large to hold: a video's frames, and a file that is read in parts.

A stage that takes or gives one only describes work. That is done when frames are asked for, and
only for those frames, so each piece of it is timed here, under the stage that it belongs to.
"""

import functools
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ppa.errors import BadValueError, SampleError


class _ThreadTimes(threading.local):
    """The CPU time that one thread has spent on lazy values."""

    def __init__(self) -> None:
        self.ns = Counter["DeferredWork"]()
        self.total_ns = 0
        self.open: list[int] = []


_times = _ThreadTimes()


@dataclass(frozen=True)
class DeferredWork:
    """A context in which a stage's work is done later than the stage itself ran.

    It counts the CPU time, without that of any such context inside it, and blames errors on it.
    """

    stage: str
    work: str
    """What a profile counts the time as."""

    def __enter__(self) -> None:
        _times.open.append(time.thread_time_ns() - _times.total_ns)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        own = time.thread_time_ns() - _times.total_ns - _times.open.pop()
        _times.ns[self] += own
        _times.total_ns += own
        if isinstance(error, BadValueError):
            raise SampleError("", self.stage, str(error), "", error.traceback) from None


READING = DeferredWork("source", "storage")


def deferred_times() -> Counter[DeferredWork]:
    """This thread's nanoseconds so far. The difference of two tells what was done in between."""
    return _times.ns.copy()


class LazyValue(ABC):
    """A value that is read or computed only in the parts that are asked for. It never changes."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @abstractmethod
    def whole(self) -> Any:
        """All of it, as an ordinary value."""

    def touch(self) -> None:
        """Read from storage what is likely to be asked for, and drop it."""
        return

    def in_memory(self) -> "LazyValue":
        """The same value, with all that it reads from storage held in memory."""
        return self


class StreamedFile(LazyValue):
    """The contents of a file, of which a decoder reads only parts."""

    size: int
    key: Hashable = None
    """The same only for the same contents, so that what is learnt of them can be cached."""
    notes = b""
    """What its decoder had learnt of it when it was stored, if anything."""
    bytes_read = 0

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """The bytes of a range, or as many of them as there are."""

    def whole(self) -> bytes:
        return self.read(0, self.size)

    def blocks(self, length: int) -> Iterator[bytes]:
        return (self.read(start, length) for start in range(0, self.size, length))


class BytesFile(StreamedFile):
    """A file whose bytes are in memory already, as those of a table's cell are."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self.size, self.key = data, len(data), xxhash.xxh3_128_intdigest(data)

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._data[offset : offset + length])


class BlockFile(StreamedFile):
    """A file that is read in blocks of one size, of which it keeps the last few."""

    _KEPT = 4

    def __init__(self, size: int, block_bytes: int, key: Hashable) -> None:
        self.size, self.key, self.block_bytes = size, key, block_bytes
        self._kept: dict[int, bytes] = {}

    @abstractmethod
    def _read_block(self, number: int) -> bytes: ...

    def read(self, offset: int, length: int) -> bytes:
        parts, end = [], min(offset + length, self.size)
        while offset < end:
            number, start = divmod(offset, self.block_bytes)
            if (block := self._kept.get(number)) is None:
                with READING:
                    block = self._read_block(number)
                self.bytes_read += len(block)
                self._kept = dict([*self._kept.items(), (number, block)][-self._KEPT :])
            parts.append(block[start : start + end - offset])
            offset += self.block_bytes - start
        return b"".join(parts)


class Frames(LazyValue):
    """The frames of a video, each made only when it is asked for.

    `numpy.asarray` makes them all. They are C-contiguous arrays of one shape, or all bytes.
    """

    def __init__(self, count: int, work: DeferredWork) -> None:
        self._count, self._work = count, work
        self.frames_read = 0

    def __len__(self) -> int:
        return self._count

    @abstractmethod
    def _read(self, numbers: Sequence[int]) -> Iterator[Any]: ...

    @abstractmethod
    def blank_frame(self) -> Any:
        """A value of a frame's type and shape, which costs next to nothing."""

    def read(self, numbers: Sequence[int]) -> Iterator[Any]:
        """The frames of these numbers, which rise. Nobody may write to them."""
        frames = self._read(numbers)
        for _ in numbers:
            with self._work:
                frame = next(frames)
            self.frames_read += 1
            yield frame

    def __iter__(self) -> Iterator[Any]:
        return self.read(range(len(self)))

    def take(self, numbers: Sequence[int], work: DeferredWork | None = None) -> "Frames":
        """A video of the frames with these numbers, in any order and with any repeats."""
        return _Selection(self, numbers, work or self._work)

    @property
    def shape(self) -> tuple[int, ...]:
        frame = self.blank_frame()
        return (len(self), *frame.shape) if isinstance(frame, np.ndarray) else (len(self),)

    @property
    def dtype(self) -> Any:
        return getattr(self.blank_frame(), "dtype", "encoded frames")

    def whole(self) -> Any:
        """An array with the frames on its first axis, or a list if they are bytes."""
        out: Any = None
        for number, frame in enumerate(self):
            if not isinstance(frame, np.ndarray):
                out = out or [b""] * len(self)
                frame = bytes(frame)
            elif out is None:
                out = np.empty((len(self), *frame.shape), frame.dtype)
            out[number] = frame
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.whole(), dtype)


class _Selection(Frames):
    """Some frames of another video. A frame is held only while it has yet to come again."""

    def __init__(self, video: Frames, numbers: Sequence[int], work: DeferredWork) -> None:
        super().__init__(len(numbers), work)
        self._video, self._numbers = video, numbers

    def blank_frame(self) -> Any:
        return self._video.blank_frame()

    def _read(self, numbers: Sequence[int]) -> Iterator[Any]:
        wanted = [self._numbers[number] for number in numbers]
        left, held = Counter(wanted), dict[int, Any]()
        coming = zip(rising := sorted(left), self._video.read(rising), strict=True)
        for number in wanted:
            while number not in held:
                held.update([next(coming)])
            left[number] -= 1
            yield held[number] if left[number] else held.pop(number)


class ArrayFrames(Frames):
    """The frames of a video that is in memory, along an array's first axis."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(len(array), DeferredWork("source", "transform"))
        self._array = array

    def blank_frame(self) -> Any:
        return np.zeros(self._array.shape[1:], self._array.dtype)

    def _read(self, numbers: Sequence[int]) -> Iterator[Any]:
        return (np.require(self._array[number], None, ["C", "W"]) for number in numbers)


class MappedFrames(Frames):
    """Another video's frames, each passed through a function."""

    def __init__(self, video: Frames, function: Callable[[Any], Any], work: DeferredWork) -> None:
        super().__init__(len(video), work)
        self._video, self._function = video, function

    @functools.cached_property
    def _blank(self) -> Any:
        with self._work:
            return self._function(self._video.blank_frame())

    def blank_frame(self) -> Any:
        return self._blank

    def _read(self, numbers: Sequence[int]) -> Iterator[Any]:
        return map(self._function, self._video.read(numbers))


def as_frames(video: Frames | NDArray[Any]) -> Frames:
    return video if isinstance(video, Frames) else ArrayFrames(video)


def whole(value: Any) -> Any:
    """The value itself, or all of it if it is lazy."""
    return value.whole() if isinstance(value, LazyValue) else value


def leading_part(value: Any) -> Any:
    """The value itself, or if it is lazy, its first frame or its first megabyte."""
    if isinstance(value, Frames):
        return next(value.read([0]))
    return value.read(0, 2**20) if isinstance(value, StreamedFile) else value
