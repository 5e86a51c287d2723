"""The base classes of ops and source types, and the registry of their names in specs."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ppa.errors import SpecError, unknown_name_text
from ppa.pipeline.fields import Bytes, FieldType
from ppa.wording import spell_value

WorkKind = Literal["storage", "decode", "transform", "augment"]
"""What a profile counts a stage's CPU time as."""
StageKind = Literal["map", "filter", "expand", "pack", "batch"]

_OPS: dict[str, type["Stage"]] = {}
SOURCES: dict[str, type["Source"]] = {}


@functools.cache
def registered_ops() -> Mapping[str, type["Stage"]]:
    """Each op by its key: those in the modules of `ppa.ops`, and any that users have defined."""
    for module in pkgutil.iter_modules(importlib.import_module("ppa.ops").__path__):
        importlib.import_module(f"ppa.ops.{module.name}")
    return _OPS


def register_ops_in(module: ModuleType) -> None:
    """Make a module's ops those that their keys name, even if another has defined them since."""
    for op in vars(module).values():
        if isinstance(op, type) and issubclass(op, Stage) and not is_built_in(op):
            _OPS.update({op.key: op} if "key" in vars(op) else {})


def is_built_in(op: type) -> bool:
    return op.__module__.startswith("ppa.")


def _digits_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def number_between(low: float, high: float = 1e9, *, closed: bool = True) -> Any:
    """Limits for a number, which text and booleans may not stand in for."""
    return Field(strict=True, le=high, ge=low if closed else None, gt=None if closed else low)


def ascending(pair: tuple[float, float]) -> tuple[float, float]:
    """A validator for an option that is a range."""
    if pair[0] > pair[1]:
        raise ValueError("the lower end comes first")
    return pair


NonEmptyStr = Annotated[
    str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_digits_as_text)
]
Positive = Annotated[float, number_between(0, closed=False)]
Probability = Annotated[float, number_between(0, 1), Field(description="a probability from 0 to 1")]
Count = Annotated[int, number_between(1), Field(description="a whole number above zero")]


class Definition(BaseModel):
    """The pydantic base of ops and sources: frozen options, whose faults raise `SpecError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    key: ClassVar[str]
    """Its name in a spec."""

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise self._explain(error, options) from None

    @classmethod
    def _explain(cls, error: ValidationError, options: Mapping[str, Any]) -> SpecError:
        # A misspelt option is also a missing one, and the misspelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if not fault["loc"]:
            return SpecError(f"{cls.key}: {reason}.")
        option = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            message = unknown_name_text("option", option, cls.model_fields)
        elif option not in options:
            message = f'option "{option}" is missing. Add it.'
        else:
            if wanted := cls.model_fields[option].description:
                reason = f"must be {wanted}"
            message = f'option "{option}" {reason}, not {spell_value(options[option]):.80}.'
        return SpecError(f"{cls.key}: {message}", (option,))

    def options(self, *without: str) -> dict[str, Any]:
        """The options as plain data. Defaults are left out, so that adding one changes nothing."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(without))


class Stage(Definition):
    """One op with its options. Ops subclass one of the kinds in `kinds.py`, and set `key`."""

    work: ClassVar[WorkKind] = "transform"
    accepts: ClassVar[tuple[type[FieldType], ...]] = (FieldType,)
    """The types of value that the op takes."""
    draws: ClassVar[int] = 0
    """How many random numbers the op takes for each sample."""
    endings: ClassVar[tuple[str, ...]] = ()
    """For a decoder, the endings of the files that it reads."""
    holds_gil: ClassVar[bool] = False
    """Whether processes may run it faster than threads."""
    misaligns: ClassVar[str] = ""
    """If it moves pixels in ways that a mask can't follow: how, and what to do instead."""

    name: NonEmptyStr = Field("", description="text")
    field: NonEmptyStr | None = Field(None, description="a field's name")
    fields: tuple[NonEmptyStr, ...] | None = Field(
        None, min_length=1, description="a list of names"
    )
    """Instead of `field`: the op works on each of these, with the same random draws."""
    masks: tuple[NonEmptyStr, ...] | None = Field(None, description="a list of names")
    """Those of `fields` that are never blended. By default, any with "mask" in its name."""
    independent: Annotated[bool, Field(strict=True)] = Field(False, description="true or false")
    """Says that it is meant to draw apart from a like stage on another field."""

    def __init__(self, /, **options: Any) -> None:
        if not hasattr(self, "key"):
            raise SpecError(f'{type(self).__name__} needs a name for specs, as in key = "my_op".')
        super().__init__(**{"name": self.key, **options})

    def __init_subclass__(cls, *, in_specs: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if in_specs and "key" in vars(cls):
            taken = None if is_built_in(cls) else registered_ops().get(cls.key)
            if taken and is_built_in(taken):
                raise SpecError(f'ppa has an op "{cls.key}". Give {cls.__name__} another key.')
            _OPS[cls.key] = cls

    @property
    def stage_kind(self) -> StageKind:
        return "map"

    @property
    def op(self) -> "Stage":
        """The stage as it was written. Only `UserOp`, which wraps one, is not its own."""
        return self

    def inputs(self, default: str) -> tuple[str, ...]:
        """The fields that it is given."""
        return self.fields or (self.field or default,)

    def to_spec(self) -> dict[str, Any]:
        """The stage as a spec spells it."""
        return {self.op.key: self.op.options()}

    @property
    def declared_random(self) -> bool:
        return self.draws > 0

    def output(self, value: Any) -> FieldType:
        """The type that the op makes of the type `value`. Raises `SpecError` if it can't."""
        kind: FieldType = value
        return kind

    def declares(self, default: str) -> Mapping[str, FieldType]:
        """The other fields that have a new type from here on, though their values are the same."""
        return {}

    def identity(self) -> dict[str, Any]:
        """All that decides its output. That includes its name only if the name seeds draws."""
        return self.options("independent", *([] if self.declared_random else ["name"]))

    def is_mask(self, field: str) -> bool:
        return "mask" in field.lower() if self.masks is None else field in self.masks

    def on_field(self, field: str) -> "Stage":
        """What a stage with `fields` does to one of them."""
        options: dict[str, Any] = {"field": field, "fields": None}
        if self.is_mask(field) and hasattr(self, "interpolation"):
            options["interpolation"] = "nearest"
        return self.model_copy(update=options)


class Source(Definition):
    """A source of samples, such as a folder of files, with its options."""

    plain: ClassVar[bool] = False
    """Whether its samples are byte ranges of files, which cost no more to read than a shard's."""

    path: NonEmptyStr
    field: NonEmptyStr = Field("image", description="a name for the field")

    def __init_subclass__(cls, *, in_specs: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if in_specs:
            SOURCES[cls.key] = cls

    def types(self) -> dict[str, FieldType]:
        return {self.field: Bytes()}

    def identity(self) -> dict[str, Any]:
        """All that decides a sample's value. The path is left out, so data may move."""
        return self.options("path")

    def members(self) -> str | None:
        """A digest of which samples it has, if that is known without opening anything."""
        return None
