"""How the fields' types flow through a stage, as far as can be told without running it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ppa.errors import SpecError, not_known
from ppa.spec.fields import ANY, FORMS, OTHERS, FieldType
from ppa.spec.python import Python
from ppa.spec.registry import Source, Stage

CROPS = ("random_crop", "random_resized_crop")
"""The ops whose draws choose a window of an image."""
_MOVING = (*CROPS, "random_flip")
_COLOURING = ("color_jitter", "grayscale", "normalize")
_STORE_SUFFIXES = (".dtype", ".shape", ".checksum", ".offset", ".length")


def name_clash(names: Iterable[str]) -> str | None:
    """Why fields of these names can't be kept in one store, if so."""
    fields = set(names)
    own = {name + suffix for name in fields for suffix in _STORE_SUFFIXES}
    clashing = sorted(fields & (own | {"ppa.key", "ppa.id", "ppa.stamp"}))
    return f'a store uses the name "{clashing[0]}" for a column of its own' if clashing else None


def check_alignment(
    stage: Stage, earlier: Sequence[Stage], fields_of: Callable[[Stage], tuple[str, ...]]
) -> None:
    """Refuse a random crop or flip that would part its field from one that another stage moves."""
    for other in earlier if stage.key in _MOVING and not stage.independent else ():
        alike = other.key == stage.key or {other.key, stage.key} <= set(CROPS)
        if alike and not other.independent and set(fields_of(other)).isdisjoint(fields_of(stage)):
            names = ", ".join((*fields_of(other), *fields_of(stage)))
            raise SpecError(
                f"{other.name} and {stage.name} draw apart, so their fields would no longer line "
                f"up. Use one stage with fields: [{names}], or if that is meant, give this one "
                "independent: true."
            )


def check_field_names(source: Source) -> None:
    labelled = getattr(source, "labels", None) or source.field == "label"
    for name in source.types():
        if name == "index" or (name == "label" and labelled):
            raise SpecError(f'ppa uses the field name "{name}" itself. Choose another.')
    if clash := name_clash(source.types()):
        raise SpecError(f"{clash}. Give that field another name.")


def _check_fields(stage: Stage, given: tuple[str, ...]) -> None:
    """The `fields` of one of ppa's own ops."""
    if stage.field or stage.action != "map" or len(set(given)) < len(given):
        raise SpecError(
            f"{stage.name}: fields names each field once, does not go with field, and is for ops "
            "that give one sample for each."
        )
    if unknown := set(stage.masks or ()) - set(given):
        raise SpecError(f"{stage.name}: {not_known('field', min(unknown), given)}")
    if stage.key in _COLOURING and (mask := next(filter(stage.is_mask, given), None)):
        raise SpecError(
            f"{stage.name} would change the values of the mask {mask}. Leave it out of fields, or "
            "if it is no mask, add masks: []."
        )


def types_after(
    stage: Stage, given: tuple[str, ...], fields: Mapping[str, FieldType]
) -> dict[str, FieldType]:
    for name in given:
        if name not in fields and OTHERS not in fields and name != "label":
            raise SpecError(f"{stage.name}: {not_known('field', name, fields)}")
    if stage.fields and not isinstance(stage, Python):
        _check_fields(stage, given)
        for name in given:
            fields = types_after(stage.on_field(name), (name,), fields)
        return dict(fields)
    name, value = given[0], fields.get(given[0], ANY)
    if isinstance(stage, Python):
        several = stage.fields and stage.action != "filter"
        changed = dict.fromkeys((*given, OTHERS), ANY) if several else {}
        return {**fields, **changed, name: stage.output(value)}
    if value.form == "any":  # the engine checks each value instead
        form, *others = stage.accepts
        if others and FORMS[form].rank:
            return {**fields, name: ANY}
        value = FieldType(form, (None,) * FORMS[form].rank, guessed=bool(FORMS[form].rank))
    if value.form not in stage.accepts:
        raise SpecError(_misplaced(stage, value))
    return {**fields, name: replace(stage.output(value), guessed=value.guessed)}


def _misplaced(stage: Stage, value: FieldType) -> str:
    needed, has = FORMS[stage.accepts[0]], FORMS[value.form]
    if stage.work == "decode":
        remedy = "Decode once, as the first stage"
    elif (value.form, stage.accepts[0]) == ("tensor", "pixels"):
        remedy = f"Move it before {has.made_by}"
    else:
        remedy = f"Put {needed.made_by} before it"
    needs = " or ".join(FORMS[form].words for form in stage.accepts)
    return f"{stage.name} needs {needs}, but gets {has.words}. {remedy}."
