"""The types of a video field, and how an op on images applies to each of its frames."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppa.errors import SpecError
from ppa.pipeline.definitions import Stage
from ppa.pipeline.fields import Array, Bytes, FieldType, Image, ImageTensor, as_array
from ppa.pipeline.kinds import Draws, Map
from ppa.pipeline.lazy import DeferredWork, Frames, MappedFrames, as_frames


class Video(Array):
    """8-bit frames: time × height × width × channels. A value is an array, or `Frames`."""

    description, made_by, dtype, ndim = "a video's frames", "decode_video", "uint8", 4

    @classmethod
    def convert(cls, value: Any) -> Any:
        if isinstance(value, Frames):
            return value
        array = as_array(value)
        if array is None or array.dtype != np.uint8 or not array.size:
            return None
        return super().convert(array) if array.shape[3:] in ((1,), (3,)) else None


class VideoTensor(Array):
    """A clip of float32: channels × time × height × width, as video models take it."""

    description, made_by, dtype, ndim = "a normalised clip", "normalize", "float32", 4
    convertible = "f"


class EncodedFrames(FieldType):
    """A video whose frames are image files, as the `jpeg` rewrite stores it."""

    description = "encoded frames"


VIDEO_TYPES = (Video, VideoTensor, EncodedFrames)


def frame_type(kind: FieldType) -> FieldType:
    """The type of one frame of a video. Any other type is given back."""
    if isinstance(kind, Video):
        return Image(kind.shape[1:], kind.guessed)
    if isinstance(kind, VideoTensor):
        return ImageTensor((kind.shape[0], *kind.shape[2:]), kind.guessed)
    return Bytes(guessed=kind.guessed) if isinstance(kind, EncodedFrames) else kind


def frame_count(kind: FieldType) -> int | None:
    """How many frames every video of this type has, if that is fixed."""
    return kind.shape[isinstance(kind, VideoTensor)]


def has_videos(kinds: Iterable[FieldType]) -> bool:
    return any(isinstance(kind, VIDEO_TYPES) for kind in kinds)


def applies_to_frames(stage: Stage, kind: FieldType) -> bool:
    """Whether the stage is an op on images that is given a video, and so runs on each frame."""
    if not isinstance(kind, VIDEO_TYPES) or isinstance(kind, stage.accepts):
        return False
    return isinstance(stage, Map) and isinstance(frame_type(kind), stage.accepts)


def type_after_frame_op(stage: Stage, video: FieldType) -> FieldType:
    """What an op on images makes of a video's type."""
    frame, count = stage.output(frame_type(video)), frame_count(video)
    made: FieldType
    if isinstance(frame, Image):
        made = Video((count, *frame.shape))
    elif isinstance(frame, ImageTensor):
        made = VideoTensor((frame.shape[0], count, *frame.shape[1:]))
    elif isinstance(frame, Bytes):
        made = EncodedFrames((count,))
    else:
        raise SpecError(f"{stage.name} makes {frame.description} of an image: it takes no video.")
    return replace(made, guessed=video.guessed)


def frames_of(video: Any) -> Frames:
    """The frames of a value of any of the video types."""
    is_tensor = isinstance(video, np.ndarray) and video.dtype != np.uint8
    return as_frames(video.swapaxes(0, 1) if is_tensor else video)


@dataclass(frozen=True)
class FramewiseOp:
    """An op on images, applied to every frame of a video with the same draws.

    Lazy frames stay lazy, unless they become floats.
    """

    op: Map
    gives_floats: bool

    @classmethod
    def where_needed(cls, op: Stage, given: FieldType) -> Any:
        """What applies an op to a value of this type: the op itself, unless that is a video."""
        if not (isinstance(op, Map) and applies_to_frames(op, given)):
            return op
        return cls(op, isinstance(type_after_frame_op(op, given), VideoTensor))

    def apply(self, video: Any, draws: Draws) -> Any:
        work = DeferredWork(self.op.name, self.op.work)
        frames = MappedFrames(frames_of(video), lambda frame: self.op.apply(frame, draws), work)
        if self.gives_floats:
            return np.stack(list(frames), axis=1)
        return frames if isinstance(video, Frames) else frames.whole()


def preview_frames(video: Any, count: int = 4) -> list[Any]:
    """Up to `count` evenly spaced frames, as values of its `frame_type`. No others are made."""
    frames = frames_of(video)
    numbers = np.linspace(0, len(frames) - 1, min(count, len(frames))).astype(int)
    return list(frames.read(numbers.tolist()))
