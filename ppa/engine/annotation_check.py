"""Checks that a user's code has left an image and its annotations fitting each other."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ppa.engine.steps import Sample
from ppa.errors import BadValueError
from ppa.pipeline.fields import Annotation, Fields, describe
from ppa.pipeline.kinds import GeometricMap
from ppa.pipeline.objects import Boxes, Keypoints, ObjectField, ObjectValues
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python
from ppa.pipeline.type_check import annotations_of
from ppa.sources.annotated.image_headers import coded_size


@dataclass(frozen=True)
class AnnotationCheck:
    """What is checked of each sample that one `python` stage or user-defined op gives."""

    left_behind: Mapping[str, Annotation]
    """The annotations that hold positions in an image which the stage gets, while it does not."""
    per_object: tuple[tuple[str, ...], ...]
    """For each image whose objects the stage may change, the fields with a row for each."""

    @classmethod
    def of(cls, stage: Python, pipeline: Pipeline, after: Fields) -> Self:
        """`after` has the types of the fields once the stage has run."""
        if isinstance(stage.op, GeometricMap):  # its annotations follow its window
            return cls({}, ())
        given = stage.inputs(pipeline.source.field)
        # A mask that is decoded later is compared with its image then, but these have no size.
        later = {k: it for k, it in pipeline.fields().items() if isinstance(it, Boxes | Keypoints)}
        left_behind = {
            name: kind
            for name, kind in annotations_of(given, {**after, **later}).items()
            if name not in given and not isinstance(kind, ObjectValues)
        }
        images = {name: it.image for name, it in after.items() if isinstance(it, ObjectField)}
        changed = dict.fromkeys(images[name] for name in given if name in images)
        groups = (tuple(name for name in images if images[name] == image) for image in changed)
        return cls(left_behind, tuple(groups))

    def run(self, sample: Sample, made: Sample) -> None:
        """Raises `BadValueError` unless what the stage `made` of the sample still fits together."""
        for name, kind in self.left_behind.items():
            if name in sample and name in made:
                _require_same_size(sample[str(kind.image)], made.get(str(kind.image)), name)
        for names in self.per_object:
            rows = {it: len(made[it]) for it in names if hasattr(made.get(it), "__len__")}
            if len(set(rows.values())) > 1:
                counts = ", ".join(f"{count} in {name}" for name, count in rows.items())
                raise BadValueError(
                    f"it left other numbers of objects in each field ({counts}); give this stage "
                    "all of those, in fields"
                )


def _possible_sizes(image: Any) -> set[tuple[int, ...]]:
    """What may be an image's height and width, as its channels may come first or last."""
    if isinstance(image, bytes | memoryview):
        with contextlib.suppress(BadValueError):
            return {size := coded_size(image), size[::-1]}  # a decoder may turn it by its EXIF tag
    shape = tuple(image.size[::-1] if hasattr(image, "getpixel") else getattr(image, "shape", ()))
    if len(shape) != 3:
        return {shape} if len(shape) == 2 else set()
    return {
        size for size, channels in ((shape[:2], shape[2]), (shape[1:], shape[0])) if channels < 5
    }


def _require_same_size(before: Any, after: Any, annotation: str) -> None:
    sizes = _possible_sizes(before), _possible_sizes(after)
    if all(sizes) and sizes[0].isdisjoint(sizes[1]):
        was = (
            "a file of another size" if isinstance(before, bytes | memoryview) else describe(before)
        )
        raise BadValueError(
            f"it made {describe(after)} of {was}, which {annotation} can't follow; "
            f"use ppa's ops to resize and crop, or give this stage {annotation} too, in fields"
        )
