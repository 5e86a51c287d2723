"""The ops that decode a video, and that take a clip of its frames."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ppa.errors import BadValueError
from ppa.ops.decoders.video_frames import DecodedFrames
from ppa.ops.decoders.video_index import frame_index
from ppa.pipeline.definitions import Stage, number_between
from ppa.pipeline.fields import Bytes, FieldType
from ppa.pipeline.kinds import Draws, Map
from ppa.pipeline.lazy import BytesFile, DeferredWork, Frames, StreamedFile, as_frames
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.video import Video

FrameCount = Annotated[
    int, number_between(1, 100_000), Field(description="a whole number from 1 to 100000")
]


class DecodeVideo(Map):
    """Decodes a video file to upright RGB frames: uint8, time × height × width × 3.

    Only the frames that later stages use are decoded.
    """

    key = "decode_video"
    work = "decode"
    accepts = (Bytes,)
    endings = (
        *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts"),
        *(".m2ts", ".flv", ".wmv", ".ogv", ".3gp", ".mxf", ".y4m"),
    )

    def output(self, value: FieldType) -> FieldType:
        return Video((None, None, None, 3))

    def apply(self, data: StreamedFile | bytes | memoryview, draws: Draws) -> Frames:
        file = data if isinstance(data, StreamedFile) else BytesFile(data)
        return DecodedFrames(file, frame_index(file), DeferredWork(self.name, self.work))


class ClipOp(Map):
    """The base of the ops that take `frames` frames of a video."""

    accepts = (Video,)

    frames: FrameCount
    if_short: Literal["repeat_last", "loop", "error"] = "repeat_last"
    """What a clip has where it runs past the video's end: the last frame, or the first again."""
    stride: FrameCount | None

    @property
    def span(self) -> int:
        """The fewest frames that a video needs for a whole clip."""
        return (self.frames - 1) * (self.stride or 1) + 1

    @abstractmethod
    def frame_numbers(self, count: int, draws: Draws) -> list[int]:
        """The clip's frames, in a video of `count`."""

    def output(self, value: Video) -> FieldType:
        return Video((self.frames, *value.shape[1:]))

    def apply(self, video: Any, draws: Draws) -> Frames:
        numbers = self.frame_numbers(len(video), draws)
        return as_frames(video).take(numbers, DeferredWork(self.name, self.work))

    def _strided(self, count: int, place: float) -> list[int]:
        """The clip that starts `place` of the way through the starts at which it fits, or at 0."""
        if count < self.span and self.if_short == "error":
            raise BadValueError(f"it has {count} frames, and the clip spans {self.span}")
        start = int(place * max(count - self.span + 1, 0))
        numbers = range(start, start + self.span, self.stride or 1)
        return [it % count if self.if_short == "loop" else min(it, count - 1) for it in numbers]


class RandomClip(ClipOp):
    """Takes `frames` frames, `stride` apart, from a uniformly random start."""

    key = "random_clip"
    work = "augment"
    draws = 1

    stride: FrameCount = 1

    def frame_numbers(self, count: int, draws: Draws) -> list[int]:
        return self._strided(count, draws[0])


class UniformClip(ClipOp):
    """Takes `frames` frames that are spread evenly from the first to the last."""

    key = "uniform_clip"

    stride: FrameCount | None = Field(None, description="a whole number from 1 to 100000")
    """With it, they are this far apart, in the video's middle."""

    def frame_numbers(self, count: int, draws: Draws) -> list[int]:
        if self.stride or count < self.frames:
            return self._strided(count, 0.5)
        return [it * (count - 1) // max(self.frames - 1, 1) for it in range(self.frames)]


def stages_on(pipeline: Pipeline, field: str, start: int) -> Iterator[Stage]:
    """The stages from `start` on that are given a field."""
    return (stage for stage in pipeline.between(start) if field in pipeline.fields_of(stage))


def streamed_fields(pipeline: Pipeline, start: int) -> tuple[str, ...]:
    """The fields whose files are read only in parts, since they go next to `decode_video`."""
    decoders = (stage for stage in pipeline.between(start) if isinstance(stage, DecodeVideo))
    fields = sorted({field for stage in decoders for field in pipeline.fields_of(stage)})
    return tuple(
        it for it in fields if isinstance(next(stages_on(pipeline, it, start)), DecodeVideo)
    )
