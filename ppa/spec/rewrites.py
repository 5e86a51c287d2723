"""The inexact rewrites, each of which changes the stages around a split. See docs/rewrites.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ppa.errors import InputError
from ppa.spec import image, lossy
from ppa.spec.fields import ANY, FieldType
from ppa.spec.pipeline import Pipeline
from ppa.spec.registry import Stage
from ppa.spec.splits import Split, find_split
from ppa.spec.strategy import NONE, PACKED, Strategy, parse_rewrites

QUALITY = 90
_RESIZES = (image.Resize, image.RandomResizedCrop)
_GEOMETRIC = (*_RESIZES, image.CenterCrop, image.RandomCrop, image.RandomFlip)


@dataclass
class _Draft:
    """A pipeline being rewritten. Only the source's own field is touched."""

    pipeline: Pipeline
    offline: int

    def on_field(self, first: int = 0) -> list[Stage]:
        field, stages = self.pipeline.source.field, self.pipeline.stages[first:]
        return [stage for stage in stages if field in self.pipeline.fields_of(stage)]

    @property
    def stored(self) -> FieldType:
        return self.pipeline.fields(self.offline).get(self.pipeline.source.field, ANY)

    def decoder(self) -> tuple[int, list[Stage]]:
        """The place of `decode_image`, and what then happens to its pixels."""
        stage = next((it for it in self.on_field() if isinstance(it, image.DecodeImage)), None)
        place = self.pipeline.stages.index(stage) if stage else len(self.pipeline.stages)
        return place, self.on_field(place + 1)

    def put(self, place: int, stage: Stage, *, replaces: bool = False) -> None:
        stages = list(self.pipeline.stages)
        stages[place : place + replaces] = [stage]
        self.pipeline = self.pipeline.with_stages(stages)

    def store_through(self, offline: Stage, online: Stage | None = None) -> None:
        self.put(self.offline, offline)
        self.offline += 1
        if online:
            self.put(self.offline, online)


def _scale(draft: _Draft, side: int) -> str | None:
    place, later = draft.decoder()
    if not later or not isinstance(later[0], _RESIZES):
        return "decode_image followed by a resize or a random resized crop"
    options = draft.pipeline.stages[place].model_dump()
    draft.put(place, lossy.ScaledDecode(**options, side=side), replaces=True)
    return None


def _grey(draft: _Draft, _: int) -> str | None:
    place, later = draft.decoder()
    after_geometry = next((it for it in later if not isinstance(it, _GEOMETRIC)), None)
    if not isinstance(after_geometry, image.Grayscale):
        return "decode_image, then only resizes, crops and flips, and then grayscale"
    draft.put(place + 1, image.Grayscale(name="+grey"))  # the user's stage then has nothing to do
    draft.offline += place < draft.offline
    return None


def _cap(draft: _Draft, side: int) -> str | None:
    follows = any(
        isinstance(it, image.RandomResizedCrop) for it in draft.on_field(draft.offline)[:1]
    )
    if draft.stored.form != "pixels" or any(draft.stored.size) or not follows:
        return "pixels of any size at the split, and a random resized crop next"
    draft.store_through(lossy.Cap(name="+cap", side=side))
    return None


def _jpeg(draft: _Draft, quality: int) -> str | None:
    if (stored := draft.stored).form != "pixels" or not stored.channels:
        return "8-bit pixels at the split"
    back = lossy.FromJpeg(name="-jpeg", shape=stored.shape)
    draft.store_through(lossy.ToJpeg(name="+jpeg", quality=quality), back)
    return None


def _float16(draft: _Draft, _: int) -> str | None:
    if draft.stored.form not in lossy.FLOAT_FORMS:
        return "floats from one of ppa's ops at the split"
    back = lossy.FromFloat16(name="-float16", dtype=draft.stored.dtype)
    draft.store_through(lossy.ToFloat16(name="+float16"), back)
    return None


_APPLY: dict[str, Callable[[_Draft, int], str | None]] = {
    "scale": _scale, "grey": _grey, "cap": _cap, "jpeg": _jpeg, "float16": _float16,
}  # fmt: skip
"""Each returns what it needs, if that is missing."""


def rewritten(pipeline: Pipeline, strategy: Strategy) -> Pipeline:
    """What the strategy really runs. Its split keeps its name, and takes in the new stages."""
    if not strategy.rewrites or pipeline.rewritten:
        return pipeline
    split = find_split(pipeline, strategy.split, allow_frozen=True)
    draft = _Draft(pipeline, max(split.offline_stages, 0))
    if shared := next((it for it in draft.on_field() if it.fields and it.key != "python"), None):
        raise InputError(f"a rewrite would change only one of the fields of {shared.name}.")
    for name, number in parse_rewrites(strategy.rewrites).items():
        if needs := _APPLY[name](draft, number):
            raise InputError(
                f'the rewrite "{name}" does not fit the split "{split.name}": it needs {needs}.'
            )
    return draft.pipeline.rewriting(pipeline, split.name, draft.offline)


def fits(pipeline: Pipeline, split: Split, rewrites: str) -> bool:
    try:
        rewritten(pipeline, Strategy.at(split.name, rewrites=rewrites))
    except InputError:
        return False
    return True


def promising(pipeline: Pipeline, splits: Sequence[Split]) -> list[tuple[Split, str]]:
    """The few that a profile tries unasked: each at the split where it has most to gain."""
    resize = next((it for it in _Draft(pipeline, 0).on_field() if isinstance(it, _RESIZES)), None)
    size = resize.size if resize else 1
    side = size if isinstance(size, int) else max(size)
    if isinstance(resize, image.RandomResizedCrop):
        side = round(side * 8 / 7)  # as 256 is to 224
    encoded = [split for split in splits if split.name in (NONE, PACKED)]
    stored = ["grey", f"cap{side * 3 // 2}", f"cap{side}", f"jpeg{QUALITY}"]
    stored += [f"cap{side}+jpeg{QUALITY}", "float16"]
    found = []
    for rewrites, among in [(f"scale{side}", encoded), *((it, splits[::-1]) for it in stored)]:
        found += [(split, rewrites) for split in among if fits(pipeline, split, rewrites)][:1]
    return found
