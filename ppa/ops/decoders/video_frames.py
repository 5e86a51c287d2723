"""Decoding some frames of a video, to the same bits as decoding it from its start."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ppa.errors import BadValueError
from ppa.ops.decoders.image_files import Pixels
from ppa.ops.decoders.video_files import OpenVideo, RgbConverter, open_video
from ppa.ops.decoders.video_index import FrameIndex
from ppa.pipeline.lazy import DeferredWork, Frames, StreamedFile

_SEEK_MARGINS = (0, 1, 4)
"""Some containers land after the time that they are given. So a seek aims this many keyframes
early, in turn."""


class DecodedFrames(Frames):
    """The frames of a video file. Decoding starts at the keyframe before those that are wanted."""

    def __init__(self, file: StreamedFile, index: FrameIndex, work: DeferredWork) -> None:
        super().__init__(len(index), work)
        self._file, self._index = file, index

    def blank_frame(self) -> Pixels:
        return np.zeros((*self._index.size, 3), np.uint8)

    def _read(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        convert, done = RgbConverter(*self._index.size, self._index.orientation), 0
        if len(self._index.keyframes) and len(numbers) < len(self):
            try:
                for frame in self._by_seeking(numbers):
                    yield convert(frame)
                    done += 1
            except BadValueError:  # a keyframe may be none in truth; damage shows again below
                pass
        yield from map(convert, self._from_the_start(numbers[done:]))

    def _from_the_start(self, numbers: Sequence[int]) -> Iterator[Any]:
        index = self._index
        with open_video(self._file) as video:
            frames, at = video.decode(video.packets()), 0
            for number in numbers:
                frame, at = next(itertools.islice(frames, number - at, None), None), number + 1
                if frame is None or (len(index.keyframes) and frame.pts != index.times[number]):
                    raise BadValueError(f"it is damaged: frame {number} can't be decoded")
                yield frame

    def _by_seeking(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Raises `BadValueError` as soon as the file does not behave as its index says."""
        index = self._index
        wanted = set(index.times[list(numbers)].tolist())
        with open_video(self._file, strict=not index.is_checked) as video:
            frames: Iterator[Any] = iter(())
            reached = None
            for number in numbers:
                key, time = index.keyframe_before(number), index.times[number]
                if reached is None or index.keyframes[max(key, 0), 0] > reached:
                    is_there = reached is None and key <= 0
                    packets = video.packets() if is_there else self._seek(video, key)
                    frames = video.decode(_skipping_unused(video, packets, wanted))
                    frames = frames if is_there else _from_keyframe(frames, index.keyframes[key, 0])
                frame = next((it for it in frames if it.pts is None or it.pts >= time), None)
                if frame is None or frame.pts != time:
                    raise BadValueError("a frame is missing")
                # Going on is cheaper than a seek to a keyframe that comes next in any case.
                reached = index.times[min(number + 1, len(index) - 1)]
                yield frame

    def _seek(self, video: OpenVideo, key: int) -> Iterator[Any]:
        """The packets from a keyframe on."""
        keyframes = self._index.keyframes
        shown = keyframes[key, 0]
        aims = [shown, *(keyframes[max(key - margin, 0), 1] for margin in _SEEK_MARGINS)]
        for aim in dict.fromkeys(aims):
            video.container.seek(int(aim), stream=video.stream)
            packets = video.packets()
            found = (it for it in packets if it.is_keyframe and it.pts is not None)
            first = next((it for it in found if it.pts >= shown), None)
            if first is not None and first.pts == shown:
                return itertools.chain([first], packets)
        raise BadValueError("a keyframe is missing")


def _from_keyframe(frames: Iterator[Any], time: int) -> Iterator[Any]:
    """The frames from a keyframe on, which must be a whole picture.

    In an open GOP, some that are decoded after it are shown before it. They are not right.
    """
    first = next((it for it in frames if it.pts is None or it.pts >= time), None)
    if first is None or first.pts != time or first.pict_type != 1:  # an I-frame
        raise BadValueError("a keyframe depends on other frames")
    return itertools.chain([first], frames)


def _skipping_unused(video: OpenVideo, packets: Iterator[Any], wanted: set[int]) -> Iterator[Any]:
    """Have the decoder skip each frame that is not wanted, unless another refers to it."""
    # In other codecs, a frame that FFmpeg counts as no reference may still be one.
    can_skip = video.codec.name == "h264"
    for packet in packets:
        if can_skip:
            is_unused = packet.pts is not None and packet.pts not in wanted
            video.codec.skip_frame = "NONREF" if is_unused else "DEFAULT"
        yield packet
