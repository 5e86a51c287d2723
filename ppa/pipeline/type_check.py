"""The type checker: what each stage makes of the fields' types, and which stages can't fit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations

from ppa.errors import SpecError, unknown_name_text
from ppa.pipeline.definitions import Source, Stage
from ppa.pipeline.fields import (
    ANY,
    OTHER_FIELDS,
    Annotation,
    Fields,
    FieldType,
    Image,
    ImageTensor,
    Raster,
    Unknown,
)
from ppa.pipeline.kinds import Choice, Composite, Fork, GeometricMap, ObjectFilter
from ppa.pipeline.objects import Boxes, ObjectField
from ppa.pipeline.packing import Pack
from ppa.pipeline.python import Python
from ppa.pipeline.sources import FileList
from ppa.pipeline.video import Video, VideoTensor, applies_to_frames, type_after_frame_op

_STORE_SUFFIXES = (".dtype", ".shape", ".checksum", ".offset", ".length")


def name_clash(names: Iterable[str]) -> str | None:
    """Why fields of these names can't be kept in one store, if so."""
    fields = set(names)
    own = {name + suffix for name in fields for suffix in _STORE_SUFFIXES}
    clashing = sorted(fields & (own | {"ppa.key", "ppa.id", "ppa.stamp"}))
    return f'a store uses the name "{clashing[0]}" for a column of its own' if clashing else None


def check_field_names(source: Source) -> None:
    """Refuse a source whose fields have names that ppa or a store needs."""
    labelled = getattr(source, "labels", None) or source.field == "label"
    for name in source.types():
        if name == "index" or (name == "label" and labelled):
            raise SpecError(f'ppa uses the field name "{name}" itself. Choose another.')
    if clash := name_clash(source.types()):
        raise SpecError(f"{clash}. Give that field another name.")


def check_label_is_free(stage: Stage, source: Source) -> None:
    """Refuse a fork that makes a field `label`, if the source's classes go by that name."""
    labelled = getattr(source, "labels", None) not in (None, "none") or isinstance(source, FileList)
    if labelled and isinstance(stage, Fork) and "label" in stage.copies():
        raise SpecError(
            f'{stage.name}: the field name "label" is taken by the source\'s classes. Choose '
            "another, or leave labels out of the source."
        )


def _geometric(stages: Iterable[Stage], default: str) -> list[GeometricMap]:
    """The crops, resizes and flips among the stages and inside them."""
    found = []
    for stage in stages:
        if isinstance(stage, Composite) and not isinstance(stage, Fork):
            found += _geometric(stage.inner(stage.inputs(default)[0]), default)
        elif isinstance(stage.op, GeometricMap):
            found.append(stage.op)
    return found


def leaf_stages(stages: Iterable[Stage], default: str) -> Iterator[Stage]:
    """The stages that hold no others, among these and inside them."""
    for stage in stages:
        if isinstance(stage, Fork):
            yield from leaf_stages(chain.from_iterable(stage.copies().values()), default)
        elif isinstance(stage, Composite):
            yield from leaf_stages(stage.inner(stage.inputs(default)[0]), default)
        else:
            yield stage


def check_alignment(
    stage: Stage, earlier: Sequence[Stage], before: Fields, after: Fields, default: str
) -> None:
    """Refuse a stage after which an image and its mask would no longer line up."""
    annotated = any(isinstance(kind, Annotation) for kind in after.values())
    so_far = leaf_stages([*earlier, stage] if annotated else [], default)
    for other in (it for it in so_far if it.op.misaligns):
        for name in annotations_of(other.inputs(default), after):
            raise SpecError(f"{name} can't follow {other.name}, which {other.op.misaligns}.")
    boxes = [(kind.image, name) for name, kind in after.items() if isinstance(kind, Boxes)]
    for (image, name), (other_image, second) in combinations(boxes, 2):
        if image == other_image:
            raise SpecError(f"{image} has boxes in both {name} and {second}. Join them first.")
    moved = _geometric(earlier, default)
    for name, kind in after.items():
        is_new = not isinstance(before.get(name), Annotation) and not isinstance(stage, Fork)
        for other in moved if is_new else ():
            if isinstance(kind, Annotation) and kind.image in other.inputs(default):
                raise SpecError(
                    f"{other.name} has moved {kind.image} before {stage.name} makes {name}, so "
                    f"the two would not line up. Put {stage.name} before it."
                )
    for op in _geometric([stage], default):
        for other in moved if op.chooses and not op.independent else ():
            fields = other.inputs(default)
            apart = set(fields).isdisjoint(op.inputs(default)) and not other.independent
            if other.chooses == op.chooses and apart:
                names = ", ".join((*fields, *op.inputs(default)))
                raise SpecError(
                    f"{other.name} and {op.name} draw apart, so their fields would no longer line "
                    f"up. Use one stage with fields: [{names}], or if that is meant, give this one "
                    "independent: true."
                )


def annotations_of(images: Sequence[str], fields: Fields) -> dict[str, Annotation]:
    """The fields that describe any of these images."""
    return {
        name: kind
        for name, kind in fields.items()
        if isinstance(kind, Annotation) and kind.image in images
    }


def followers(stage: Stage, fields: Fields, default: str) -> dict[str, Annotation]:
    """The annotations that a stage changes along with its own fields."""
    given = stage.inputs(default)
    if isinstance(stage, ObjectFilter) and isinstance(boxes := fields.get(given[0]), Boxes):
        described = annotations_of([str(boxes.image)], fields).items()
        return {name: kind for name, kind in described if isinstance(kind, ObjectField)}
    return annotations_of(given, fields) if isinstance(stage, GeometricMap) else {}


def newly_paired(stage: Stage, before: Fields, after: Fields) -> dict[str, dict[str, Annotation]]:
    """By image, the annotations that can first be compared with its pixels after this stage."""

    def pairs(fields: Fields) -> set[str]:
        images = [name for name, kind in fields.items() if isinstance(kind, Raster)]
        return set(annotations_of(images, fields))

    new = pairs(after) - pairs(before) if stage.stage_kind == "map" else set()
    found = {image: annotations_of([image], after) for image in after}
    return {} if isinstance(stage, Fork) else {k: it for k, it in found.items() if new & it.keys()}


def own_inputs(stage: Stage, fields: Fields, default: str) -> tuple[str, ...]:
    """The fields that the op itself is applied to, without annotations that follow them."""
    given = stage.inputs(default)
    following = annotations_of(given, fields) if isinstance(stage, GeometricMap) else {}
    return tuple(name for name in given if name not in following)


def forked_fields(fork: Fork, fields: Fields, default: str) -> dict[str, str]:
    """Each field that a fork adds, with the one that it is a copy of."""
    field = fork.inputs(default)[0]
    copies = dict.fromkeys(fork.copies(), field)
    described = annotations_of([field], fields)
    return copies | {f"{copy}_{name}": name for copy in copies for name in described}


def types_after_copying(fork: Fork, fields: Fields, default: str) -> Fields:
    """The fields once a fork has made its copies, and before its stages run on them."""
    copied, field = forked_fields(fork, fields, default), fork.inputs(default)[0]
    after = {name: it for name, it in fields.items() if fork.keep or name not in copied.values()}
    if taken := sorted(copied.keys() & {*after, "index"}):
        raise SpecError(f'{fork.name}: the field name "{taken[0]}" is taken. Choose another.')
    for copy in fork.copies():
        after[copy] = fields.get(field, ANY)
        for name, kind in annotations_of([field], fields).items():
            after[f"{copy}_{name}"] = replace(kind, image=copy)
    return after


def types_after(stages: Iterable[Stage], fields: Fields, default: str) -> Fields:
    """The fields after these stages. `default` is the field of a stage that names none."""
    for stage in stages:
        fields = _after_stage(stage.op, fields, default)
    return fields


def _after_stage(stage: Stage, fields: Fields, default: str) -> Fields:
    given = stage.inputs(default)
    for name in given:
        if name not in fields and OTHER_FIELDS not in fields and name != "label":
            raise SpecError(f"{stage.name}: {unknown_name_text('field', name, fields)}")
    if isinstance(stage, Python):
        return _after_python(stage, given, fields)
    if stage.fields:
        _check_several_fields(stage, given)
    if isinstance(stage, Pack):
        _output_type(stage, fields.get(given[0], ANY))  # which refuses any other type
        return stage.window_types(given[0])
    if isinstance(stage, Fork):
        inner = [it for stages in stage.copies().values() for it in stages]
        return types_after(inner, types_after_copying(stage, fields, default), default)
    if isinstance(stage, Choice):
        ends = [types_after(it, fields, default) for it in stage.branches(given[0])]
        return {name: _common_type(stage, [end.get(name) for end in ends]) for name in ends[0]}
    if isinstance(stage, ObjectFilter) and not isinstance(fields.get(given[0]), Boxes):
        raise SpecError(_misplaced(stage, fields.get(given[0], ANY)))
    after = dict(fields)
    for name, declared in stage.declares(default).items():
        if name not in fields and OTHER_FIELDS not in fields:
            raise SpecError(f"{stage.name}: {unknown_name_text('field', name, fields)}")
        after[name] = fields[name] if isinstance(fields.get(name), Annotation) else declared
    for name in own_inputs(stage, fields, default):
        made = _output_type(stage, fields.get(name, ANY))
        if isinstance(made, Annotation) and made.image is None:
            made = replace(made, image=default)
        others = fields.keys() - {name}
        if isinstance(made, Annotation) and others.isdisjoint((made.image, OTHER_FIELDS)):
            raise SpecError(f"{stage.name}: {unknown_name_text('image', made.image, others)}")
        after[name] = made
        size = made.size if isinstance(made, Raster) else (None, None)
        following = annotations_of([name], fields) if isinstance(stage, GeometricMap) else {}
        for other, kind in following.items():
            after[other] = replace(kind.for_image_size(*size), guessed=made.guessed or kind.guessed)
    return after


def _after_python(stage: Python, given: Sequence[str], fields: Fields) -> Fields:
    """An annotation stays one, so that it goes on following its image."""
    if stage.stage_kind == "filter":
        return {**fields, given[0]: fields.get(given[0], ANY)}
    unknown = (*given, OTHER_FIELDS) if stage.fields else ()
    changed: dict[str, FieldType] = dict.fromkeys(unknown, ANY)
    changed[given[0]] = stage.output(fields.get(given[0], ANY))
    for name in given:
        if isinstance(kind := fields.get(name), Annotation) and changed[name] is ANY:
            changed[name] = replace(kind, shape=(None,) * len(kind.shape), guessed=True)
    return {**fields, **changed}


def _output_type(stage: Stage, value: FieldType) -> FieldType:
    if isinstance(value, Unknown):  # the engine checks each value instead
        first, *others = stage.accepts
        if (others and first.ndim) or first is FieldType:
            made = ANY if first.ndim else stage.output(value)
            return replace(made, guessed=True)
        value = first((None,) * first.ndim, guessed=bool(first.ndim))
    if applies_to_frames(stage, value):
        return type_after_frame_op(stage, value)
    if not isinstance(value, stage.accepts):
        raise SpecError(_misplaced(stage, value))
    made = stage.output(value)
    return replace(made, guessed=value.guessed or made.guessed)


def _common_type(stage: Choice, ends: Sequence[FieldType | None]) -> FieldType:
    """The type that a field has whichever branch runs."""
    kinds = [kind for kind in ends if kind and not isinstance(kind, Unknown)]
    if len({replace(kind, shape=(), guessed=False) for kind in kinds}) > 1 or None in ends:
        found = " and ".join(dict.fromkeys(kind.description for kind in kinds))
        raise SpecError(
            f"{stage.name} must give one type of value whichever of its stages run, but gives "
            f"{found}. Move the stage that changes the type out of it."
        )
    if len(kinds) < len(ends):
        return ANY
    axes = zip(*(kind.shape for kind in kinds), strict=True)
    shape = tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in axes)
    return replace(kinds[0], shape=shape, guessed=any(kind.guessed for kind in kinds))


def _check_several_fields(stage: Stage, given: tuple[str, ...]) -> None:
    is_plain_map = stage.stage_kind == "map" and not isinstance(stage, Composite)
    if stage.field or not is_plain_map or len(set(given)) < len(given):
        raise SpecError(
            f"{stage.name}: fields names each field once, does not go with field, and is for ops "
            "that give one sample for each and hold no other stages."
        )
    if unknown := set(stage.masks or ()) - set(given):
        raise SpecError(f"{stage.name}: {unknown_name_text('field', min(unknown), given)}")
    changes_pixels = Image in stage.accepts and not isinstance(stage, GeometricMap)
    if changes_pixels and (mask := next(filter(stage.is_mask, given), None)):
        raise SpecError(
            f"{stage.name} would change the values of the mask {mask}. Leave it out of fields, or "
            "if it is no mask, add masks: []."
        )


def _misplaced(stage: Stage, value: FieldType) -> str:
    needed = stage.accepts[0]
    if isinstance(value, Annotation) and isinstance(stage, GeometricMap):
        remedy = f"Apply it to {value.image}, which this field follows"
    elif stage.work == "decode":
        remedy = "Decode once, as the first stage"
    elif isinstance(value, ImageTensor | VideoTensor) and needed in (Image, Video):
        remedy = f"Move it before {value.made_by}"
    else:
        remedy = f"Put {needed.made_by or 'a stage that decodes it'} before it"
    needs = " or ".join(kind.description for kind in stage.accepts)
    return f"{stage.name} needs {needs}, but gets {value.description}. {remedy}."
