"""The inexact rewrites: lossy changes, such as JPEG or float16, for a smaller or faster store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ppa.errors import InputError
from ppa.ops import lossy
from ppa.ops.color import Grayscale
from ppa.ops.image_decoding import DecodeImage
from ppa.ops.resizing import RandomResizedCrop, Resize
from ppa.ops.video import ClipOp, stages_on
from ppa.pipeline.definitions import Stage
from ppa.pipeline.fields import ANY, FieldType, Image
from ppa.pipeline.kinds import GeometricMap
from ppa.pipeline.pipeline import Pipeline, RewriteOrigin
from ppa.pipeline.splits import Split, find_split
from ppa.pipeline.strategy import NONE, PACKED, Strategy, parse_rewrites
from ppa.pipeline.type_check import annotations_of
from ppa.pipeline.video import frame_type

QUALITY = 90
_RESIZES = (Resize, RandomResizedCrop)


@dataclass
class _PipelineDraft:
    """A mutable pipeline and split position, into which inexact rewrites insert stages.

    Only the source's own field is touched.
    """

    pipeline: Pipeline
    offline: int

    def on_field(self, first: int = 0) -> list[Stage]:
        """The stages on the field, without clip ops, which change no frame."""
        stages = stages_on(self.pipeline, self.pipeline.source.field, first)
        return [stage for stage in stages if not isinstance(stage, ClipOp)]

    @property
    def stored(self) -> FieldType:
        """The type at the split. Of a video, that of a frame."""
        return frame_type(self.pipeline.fields(self.offline).get(self.pipeline.source.field, ANY))

    def decoder(self) -> tuple[int, list[Stage]]:
        """The place of `decode_image`, and what then happens to its pixels."""
        stage = next((it for it in self.on_field() if isinstance(it, DecodeImage)), None)
        place = self.pipeline.stages.index(stage) if stage else len(self.pipeline.stages)
        return place, self.on_field(place + 1)

    def put(self, place: int, *new: Stage, replaces: bool = False) -> None:
        stages = list(self.pipeline.stages)
        stages[place : place + replaces] = new
        self.pipeline = replace(self.pipeline, stages=tuple(stages))

    def store_through(self, offline: Stage, *online: Stage) -> None:
        """Add a stage just before the split, and any that undo it just after."""
        self.put(self.offline, offline, *online)
        self.offline += 1


def _scale(draft: _PipelineDraft, side: int) -> str | None:
    place, later = draft.decoder()
    if not later or not isinstance(later[0], _RESIZES):
        return "decode_image followed by a resize or a random resized crop"
    options = draft.pipeline.stages[place].model_dump()
    draft.put(place, lossy.ScaledDecode(**options, side=side), replaces=True)
    return None


def _grey(draft: _PipelineDraft, _: int) -> str | None:
    place, later = draft.decoder()
    after_geometry = next((it for it in later if not isinstance(it, GeometricMap)), None)
    if not isinstance(after_geometry, Grayscale):
        return "decode_image, then only resizes, crops and flips, and then grayscale"
    draft.put(place + 1, Grayscale(name="+grey"))  # the user's stage then has nothing to do
    draft.offline += place < draft.offline
    return None


def _cap(draft: _PipelineDraft, side: int) -> str | None:
    follows = any(isinstance(it, RandomResizedCrop) for it in draft.on_field(draft.offline)[:1])
    if not isinstance(stored := draft.stored, Image) or any(stored.size) or not follows:
        return "pixels of any size at the split, and a random resized crop next"
    draft.store_through(lossy.Cap(name="+cap", side=side))
    return None


def _jpeg(draft: _PipelineDraft, quality: int) -> str | None:
    if not isinstance(stored := draft.stored, Image) or not stored.channels:
        return "8-bit pixels at the split"
    back = lossy.FromJpeg(name="-jpeg", shape=stored.shape)
    draft.store_through(lossy.ToJpeg(name="+jpeg", quality=quality), back)
    return None


def _float16(draft: _PipelineDraft, _: int) -> str | None:
    stored = draft.pipeline.fields(draft.offline).get(draft.pipeline.source.field)
    if not isinstance(stored, lossy.FLOAT_TYPES):
        return "floats from one of ppa's ops at the split"
    back = lossy.FromFloat16(name="-float16", dtype=stored.dtype)
    draft.store_through(lossy.ToFloat16(name="+float16"), back)
    return None


_APPLY: dict[str, Callable[[_PipelineDraft, int], str | None]] = {
    "scale": _scale,
    "grey": _grey,
    "cap": _cap,
    "jpeg": _jpeg,
    "float16": _float16,
}
"""Each returns what it needs, if that is missing."""


def apply_rewrites(pipeline: Pipeline, strategy: Strategy) -> Pipeline:
    """The pipeline with the strategy's rewrites. Its split keeps its name."""
    if not strategy.rewrites or pipeline.rewritten:
        return pipeline
    split = find_split(pipeline, strategy.split, allow_frozen=True)
    origin = RewriteOrigin(pipeline, split.name, max(split.offline_stages, 0))
    draft = _PipelineDraft(replace(pipeline, rewritten=origin), origin.offline_stages)
    followers = annotations_of([pipeline.source.field], pipeline.fields())
    if followers and parse_rewrites(strategy.rewrites).keys() & {"scale", "cap"}:
        raise InputError(f"a rewrite would resize the image, but not {min(followers)}.")
    if shared := next((it for it in draft.on_field() if it.fields and it.key != "python"), None):
        raise InputError(f"a rewrite would change only one of the fields of {shared.name}.")
    for name, number in parse_rewrites(strategy.rewrites).items():
        if needs := _APPLY[name](draft, number):
            raise InputError(
                f'the rewrite "{name}" does not fit the split "{split.name}": it needs {needs}.'
            )
    return replace(draft.pipeline, rewritten=replace(origin, offline_stages=draft.offline))


def rewrites_fit(pipeline: Pipeline, split: Split, rewrites: str) -> bool:
    try:
        apply_rewrites(pipeline, Strategy.at(split.name, rewrites=rewrites))
    except InputError:
        return False
    return True


def promising_rewrites(pipeline: Pipeline, splits: Sequence[Split]) -> list[tuple[Split, str]]:
    """The rewrites that a profile tries unasked, each at the split where it has most to gain."""
    stages = _PipelineDraft(pipeline, 0).on_field()
    resize = next((stage for stage in stages if isinstance(stage, _RESIZES)), None)
    size = (resize.size or getattr(resize, "max_size", 1)) if resize else 1
    side = size if isinstance(size, int) else max(size)
    if isinstance(resize, RandomResizedCrop):
        side = round(side * 8 / 7)  # as 256 is to 224
    encoded = [split for split in splits if split.name in (NONE, PACKED)]
    stored = ["grey", f"cap{side * 3 // 2}", f"cap{side}", f"jpeg{QUALITY}"]
    stored += [f"cap{side}+jpeg{QUALITY}", "float16"]
    found = []
    for rewrites, among in [(f"scale{side}", encoded), *((it, splits[::-1]) for it in stored)]:
        if best := next((it for it in among if rewrites_fit(pipeline, it, rewrites)), None):
            found.append((best, rewrites))
    return found
