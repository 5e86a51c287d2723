"""What the engine does only for videos: it foresees a clip's frames, and writes them to a batch."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppa.engine.draws import SampleDraws
from ppa.engine.fused import BatchSlots, Column, FusedImageOps
from ppa.engine.readers.base import ChooseFrames
from ppa.engine.steps import CpuTimes
from ppa.engine.workers.activity import current_activity
from ppa.errors import BadValueError
from ppa.ops.decoders.video_index import frame_index
from ppa.ops.image_kernel import DrawTables
from ppa.ops.kernels.write import write_batch
from ppa.ops.video import ClipOp, DecodeVideo, stages_on
from ppa.pipeline.fields import Image
from ppa.pipeline.lazy import (
    READING,
    DeferredWork,
    Frames,
    MappedFrames,
    StreamedFile,
    deferred_times,
)
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.video import VIDEO_TYPES, VideoTensor, frame_count, frames_of
from ppa.store.paged import serialize_file, serialize_frames
from ppa.store.store import UnreadValues
from ppa.store.values import FlatValue, serialize_value

Serialize = Callable[[str, Any], FlatValue]
"""Gives a field's value the form in which it is stored."""
EXCERPT_CLIPS = 8
"""A profile stores so many clips' worth of each video's frames."""


@dataclass(frozen=True)
class FusedClipOps(FusedImageOps):
    """The last image ops on a clip, run as one kernel that writes each frame into the batch.

    `output` is a frame's type. A frame is written as soon as it is made, while it is in the cache.
    """

    frames: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one clip in the batch. Time follows the channels, or leads if those come last."""
        first, *others = frame = super().shape
        return (self.frames, *frame) if self.format.channels_last else (first, self.frames, *others)

    def in_layout(self, image: Any) -> NDArray[Any]:
        clip = np.asarray(image)
        if (clip.dtype == np.uint8) == self.format.channels_last:
            return clip
        return np.moveaxis(clip, 0, 3) if self.format.channels_last else np.moveaxis(clip, 3, 0)

    def write(
        self, column: Column | UnreadValues, draws: SampleDraws, to: BatchSlots, spent: CpuTimes
    ) -> bool:
        """Floats are left to `separate_steps`. So is a clip at fault, which they then name."""
        given = next(iter(self.steps[0].inputs.values())) if self.steps else self.output
        if isinstance(column, UnreadValues) or isinstance(given, VideoTensor):
            return False
        if not (self.steps or isinstance(self.output, Image)):
            return False
        started, before = time.thread_time_ns(), deferred_times()
        try:
            rows = range(len(to.slots))
            return all(self._write_clip(frames_of(column[it]), draws.tables, to, it) for it in rows)
        except BadValueError:
            return False
        finally:
            deferred = deferred_times() - before
            spent[self._work] += time.thread_time_ns() - started - deferred.total()
            for work, ns in deferred.items():
                spent[work.work] += ns

    def _write_clip(self, clip: Frames, draws: DrawTables, to: BatchSlots, row: int) -> bool:
        out, frames, draws = to.array[to.slots[row]], iter(clip), self._draws_of(draws, [row])
        by_frame = out if self.format.channels_last else out.swapaxes(0, 1)
        first, slots = next(frames), np.arange(self.frames)
        if (prepared := self.kernel.prepare(np.array([first.shape]), draws)) is None:
            return False
        writer = self.kernel.writer(prepared, by_frame, to.scratch)
        for slot, frame in zip(slots[:, None], itertools.chain([first], frames), strict=True):
            write_batch(writer, prepared.windows, np.array([frame.ctypes.data]), slot)
        repeated = {name: table.repeat(self.frames, axis=0) for name, table in draws.items()}
        self.kernel.finish(by_frame, slots, repeated)
        return True


def first_clips(pipeline: Pipeline, start: int) -> dict[str, ClipOp | None]:
    """By field, the op from `start` on that decides which frames of a video are used.

    None means all, since it is a clip already. A field is left out if that is not known ahead.
    """
    found: dict[str, ClipOp | None] = {}
    for field, kind in pipeline.fields(max(start, 0)).items():
        clip = next(
            (it for it in stages_on(pipeline, field, start) if isinstance(it, ClipOp)), None
        )
        if clip and "expand" not in (it.stage_kind for it in pipeline.between(start)):
            found[field] = clip
        elif isinstance(kind, VIDEO_TYPES) and frame_count(kind):
            found[field] = None
    return found


def excerpt_lengths(pipeline: Pipeline, stop: int) -> dict[str, int]:
    """By field, how many frames of each video a profile stores after `stop` stages.

    A clip costs the same from any longer video, whose frames might take hours to store.
    """
    clips = first_clips(pipeline, stop).items()
    return {name: max(EXCERPT_CLIPS * op.frames, op.span) for name, op in clips if op}


def excerpt_share(read_share: float) -> float:
    """About what share of a split a profile stores, given the share that an epoch reads."""
    return min(EXCERPT_CLIPS * read_share, 1)


def _choose(clip: ClipOp | None, draws: SampleDraws, row: int, count: int) -> list[int]:
    if clip is None:
        return list(range(count))
    with contextlib.suppress(BadValueError):  # which the op raises again when it runs
        return clip.frame_numbers(count, draws.tables[clip.name][row])
    return []


def frame_choosers(clips: dict[str, ClipOp | None], draws: SampleDraws) -> dict[str, ChooseFrames]:
    """What tells a reader, ahead of the stages, which frames they will ask for."""
    return {field: functools.partial(_choose, clip, draws) for field, clip in clips.items()}


def _showing_progress(frame: Any) -> Any:
    """Restart the watchdog's clock, since a long video takes minutes and is not stuck."""
    current_activity().leave()
    return frame


@dataclass(frozen=True)
class ValueSerializer:
    """Serializes values for a store as `serialize_value` does, but makes videos paged values."""

    codec: str
    spool: Path | None
    """The folder in which long videos wait to be written."""
    most_frames: Mapping[str, int]
    """By field, where its videos are cut short."""

    def __call__(self, field: str, value: Any) -> FlatValue:
        if isinstance(value, Frames):
            kept = range(len(value))[: self.most_frames.get(field)]
            frames = value.take(kept) if len(kept) < len(value) else value
            frames = MappedFrames(frames, _showing_progress, READING)
            return serialize_frames(frames, self.codec, self.spool)
        if isinstance(value, StreamedFile):
            with DeferredWork(DecodeVideo.key, DecodeVideo.work):
                notes = frame_index(value).to_bytes()
            return serialize_file(value, notes, self.codec, self.spool)
        return serialize_value(value)
