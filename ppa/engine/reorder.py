"""The compiler's first pass, which reorders stages where that gives the same bits for less work."""

from dataclasses import dataclass, replace

from ppa.ops.color import ColorJitter, Grayscale
from ppa.ops.geometry import CenterCrop, RandomCrop, RandomFlip
from ppa.ops.normalize import Normalize
from ppa.ops.resizing import Resize
from ppa.pipeline.definitions import Stage
from ppa.pipeline.fields import Image
from ppa.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class StageSwap:
    """A stage that the compiler has moved ahead of another."""

    stage: str
    ahead_of: str


def _pads(crop: Stage, image: Image, before: Stage | None) -> bool:
    """Whether it may add zeros, which are other values before normalising than after."""
    if isinstance(crop, CenterCrop):
        shorter = 0
        if isinstance(before, Resize) and isinstance(before.size, int) and not before.max_size:
            shorter = before.size
        return any((has or shorter) < n for has, n in zip(image.size, crop.size, strict=True))
    return isinstance(crop, RandomCrop) and crop.pads


def _gains(pipeline: Pipeline, place: int) -> bool:
    """Whether the stage there does better ahead of the one before it."""
    *earlier, first, second = pipeline.stages[: place + 1]
    if first.fields or second.fields or not isinstance(first, Normalize | ColorJitter | Grayscale):
        return False
    field = pipeline.field_of(first)
    image = pipeline.fields(place - 1).get(field)
    if pipeline.field_of(second) != field or not isinstance(image, Image):
        return False
    if isinstance(first, Normalize):
        before = next((it for it in earlier[::-1] if field in pipeline.fields_of(it)), None)
        moves = isinstance(second, CenterCrop | RandomCrop | RandomFlip)
        return moves and not _pads(second, image, before)
    # Contrast depends on the whole image's mean. The others leave black, and so padding, as it is.
    jitter = isinstance(first, ColorJitter) and not first.contrast
    crops = isinstance(second, CenterCrop) or (isinstance(second, RandomCrop) and not second.fill)
    return (jitter or isinstance(first, Grayscale)) and crops


def reorder_stages(
    pipeline: Pipeline, start: int = 0, stop: int | None = None
) -> tuple[Pipeline, list[StageSwap]]:
    """The pipeline with crops ahead of pointwise stages and floats made last, within a range.

    Draws go by a stage's name and not its place, so they stay the same.
    """
    first, swaps = max(start, 0) + 1, []
    for place in range(len(pipeline.stages))[first:stop]:
        while place >= first and _gains(pipeline, place):
            stages = list(pipeline.stages)
            swaps.append(StageSwap(stages[place].name, stages[place - 1].name))
            stages[place - 1 : place + 1] = stages[place], stages[place - 1]
            pipeline, place = replace(pipeline, stages=tuple(stages)), place - 1
    return pipeline, swaps
