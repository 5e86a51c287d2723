"""Refuses stages that would leave a source's masks unmoved, or its objects without their boxes."""

from collections.abc import Iterable, Iterator, Sequence

from ppa.errors import SpecError
from ppa.pipeline.definitions import Source, Stage
from ppa.pipeline.fields import Annotation, Fields
from ppa.pipeline.kinds import Fork, GeometricMap, ObjectFilter
from ppa.pipeline.objects import Boxes, ObjectField
from ppa.pipeline.sources import MaskFolders, ObjectSource
from ppa.pipeline.type_check import annotations_of, leaf_stages


def _ops(stages: Iterable[Stage], default: str) -> Iterator[Stage]:
    """The ops among the stages and inside them."""
    return (stage.op for stage in leaf_stages(stages, default))


def check_objects(
    stage: Stage, earlier: Sequence[Stage], before: Fields, after: Fields, default: str
) -> None:
    """Refuse a stage after which an image's objects would not each have one box."""
    for op in _ops([stage], default):
        if isinstance(op, GeometricMap) and getattr(op, "padding_mode", "constant") != "constant":
            for name, following in annotations_of(op.inputs(default), after).items():
                if isinstance(following, Boxes):
                    raise SpecError(
                        f"{op.name} would repeat objects in its padding, where they have no "
                        f"{name}. Give it padding_mode: constant."
                    )
    for name, kind in () if isinstance(stage, Fork) else after.items():
        if isinstance(kind, ObjectField) and not isinstance(before.get(name), Annotation):
            described = annotations_of([str(kind.image)], before)
            for op in _ops(earlier, default):
                if isinstance(op, ObjectFilter) and op.field in described:
                    raise SpecError(
                        f"{op.name} drops objects before {stage.name} makes {name}, which would "
                        f"keep them. Put {stage.name} before it."
                    )


def check_masks_follow(source: Source, stages: Sequence[Stage], final: Fields) -> None:
    """Refuse to move a source's image while the masks that it comes with stay as they are."""
    if isinstance(source, MaskFolders):
        masks, decoder = "mask", "decode_mask"
    elif isinstance(source, ObjectSource) and source.masks:
        masks, decoder = "masks", "decode_instance_masks or decode_class_mask"
    else:
        return
    moving = [it for it in _ops(stages, source.field) if isinstance(it, GeometricMap)]
    is_moved = any(masks in it.inputs(source.field) for it in moving)
    if moving and not is_moved and masks in final and not isinstance(final[masks], Annotation):
        raise SpecError(
            f"{moving[0].name} would move the image, but not {masks}. Put {decoder} before it, "
            f"and after any stage of your own on {masks}."
        )
