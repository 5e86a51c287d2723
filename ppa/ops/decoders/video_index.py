"""A video's frame index: its frames' timestamps and its keyframes, by which a seek is exact."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.errors import BadValueError
from ppa.ops.decoders.video_containers import check_container
from ppa.ops.decoders.video_files import display_orientation, open_video
from ppa.pipeline.lazy import StreamedFile

_FRAME_CONTAINERS = ("mov", "matroska", "flv")
_FRAME_CODECS = ("h264", "hevc", "vp9", "av1", "prores", "mjpeg", "ffv1", "dnxhd")
"""In those containers, each packet of these codecs is one frame, and says when it is shown."""
_TIMED_CONTAINERS = (*_FRAME_CONTAINERS, "mpegts", "nut", "ivf")
"""They give every frame's time. Elsewhere FFmpeg guesses, and may guess otherwise after a seek."""
_ORDERED_CONTAINERS = ("avi", "asf", "ogg", "mxf", "dv", "yuv4mpegpipe")
"""They give the times of decoding, which are those of showing unless there are B-frames."""
_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024
"""About what Python's own objects take for each cached index."""
_HEADER = 7


@dataclass(frozen=True)
class FrameIndex:
    """Which frames a sequential decode of a file gives, and from where each can be decoded."""

    size: tuple[int, int]
    """Height and width, once the frames are upright."""
    orientation: tuple[bool, bool, bool]
    times: NDArray[np.int64]
    """Each frame's timestamp, rising. If the file's can't be relied on, each frame's number."""
    keyframes: NDArray[np.int64]
    """For each that a seek can find: when it is shown, when it is decoded, and its byte offset."""
    is_checked: bool
    """Whether every frame has been decoded, and none was damaged."""

    def __len__(self) -> int:
        return len(self.times)

    def keyframe_before(self, number: int) -> int:
        """The place in `keyframes` of the last one up to a frame, or −1."""
        return int(np.searchsorted(self.keyframes[:, 0], self.times[number], "right")) - 1

    def byte_range(self, first: int, last: int, size: int) -> tuple[int, int]:
        """About which bytes of the file are read to decode from one frame to another."""
        offsets = np.r_[0, self.keyframes[:, 2], size]
        start, end = self.keyframe_before(first) + 1, self.keyframe_before(last) + 2
        return max(int(offsets[start]), 0), int(offsets[end])

    def to_bytes(self) -> bytes:
        header = np.array([*self.size, *self.orientation, self.is_checked, len(self)])
        return np.concatenate([header, self.times, self.keyframes.ravel()], dtype="<i8").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "FrameIndex":
        numbers = np.frombuffer(data, "<i8")
        height, width, transposed, upside_down, mirrored, checked, count = numbers[
            :_HEADER
        ].tolist()
        times, keyframes = np.split(numbers[_HEADER:], [count])
        orientation = bool(transposed), bool(upside_down), bool(mirrored)
        return cls((height, width), orientation, times, keyframes.reshape(-1, 3), bool(checked))


class _IndexCache:
    """The indexes that were used last, so that each epoch need not go through every file."""

    def __init__(self) -> None:
        self._indexes, self._bytes = OrderedDict[Hashable, bytes](), 0

    def get(self, key: Hashable) -> bytes:
        """It takes no lock, which a fork might inherit while it is held."""
        if data := self._indexes.pop(key, b""):
            self._indexes[key] = data
        return data

    def put(self, key: Hashable, data: bytes) -> None:
        self._indexes[key] = data
        self._bytes += len(data) + _ENTRY_BYTES
        while self._bytes > _CACHE_BYTES and len(self._indexes) > 1:
            self._bytes -= len(self._indexes.popitem(last=False)[1]) + _ENTRY_BYTES


_cache = _IndexCache()


def frame_index(file: StreamedFile) -> FrameIndex:
    """A file's index: the one stored with it, a cached one, or else one from going through it."""
    if known := file.notes or _cache.get(file.key):
        return FrameIndex.from_bytes(known)
    index = _scan(file)
    if file.key is not None:
        _cache.put(file.key, index.to_bytes())
    return index


def _scan(file: StreamedFile) -> FrameIndex:
    check_container(file)
    with open_video(file) as video:
        listed = _PacketList()
        packets = map(listed.add, video.packets())
        if (first := next(video.decode(packets), None)) is None:
            raise BadValueError("it has no frames")
        for _ in packets:
            pass
        orientation = display_orientation(first)
        size = (first.width, first.height) if orientation[0] else (first.height, first.width)
        container, codec = video.container.format.name.partition(",")[0], video.codec
        if container == "mov" and not all(it.size for it in video.stream.index_entries):
            raise BadValueError("its table of frames is damaged")  # FFmpeg passes over those
        is_timed = container in _TIMED_CONTAINERS
        is_timed |= container in _ORDERED_CONTAINERS and not codec.has_b_frames
        by_packet = container in _FRAME_CONTAINERS and codec.codec.canonical_name in _FRAME_CODECS
        # After a seek into an open GOP, the H.264 decoder misses earlier frames as it does after
        # damage. So damage is ruled out now, and need not be looked for then.
        by_packet &= not (listed.has_open_gops and codec.name == "h264")
        times: list[Any] | None = listed.frame_times(first.pts) if by_packet else None
    is_checked = times is None
    if times is None:  # only decoding tells which frames there are
        with open_video(file) as video:
            times = [frame.pts for frame in video.decode(video.packets())]
    keyframes = np.array(listed.keyframes, np.int64).reshape(-1, 3)
    if not (is_timed and None not in times and _rises(times) and _rises(keyframes[:, 0])):
        return FrameIndex(size, orientation, np.arange(len(times)), keyframes[:0], is_checked)
    return FrameIndex(size, orientation, np.array(times, np.int64), keyframes, is_checked)


def _rises(times: Any) -> bool:
    return bool((np.diff(times) > 0).all())


class _PacketList:
    """The timestamps of a stream's packets, and its keyframes."""

    def __init__(self) -> None:
        self._times: list[int | None] = []
        self.keyframes: list[tuple[int, int, int]] = []
        self.has_open_gops = False
        """Whether some frame is shown before a keyframe that it is decoded after."""

    def add(self, packet: Any) -> Any:
        if not packet.is_discard:  # an edit list may hide the first frames
            self._times.append(packet.pts)
        if packet.is_keyframe and packet.pts is not None:
            decoded = packet.pts if packet.dts is None else packet.dts
            self.keyframes.append((packet.pts, decoded, packet.pos or 0))
        elif self.keyframes and packet.pts is not None:
            self.has_open_gops |= packet.pts < self.keyframes[-1][0]
        return packet

    def frame_times(self, first: int | None) -> list[int] | None:
        """The frames' timestamps, unless some packet lacks one, shares one or gives no frame."""
        times = sorted({time for time in self._times if time is not None})
        return times if len(times) == len(self._times) and times[:1] == [first] else None
