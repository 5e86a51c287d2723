"""How an op or a source type declares itself: subclass `Stage` or `Source`, and name it."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ppa.errors import SpecError, not_known
from ppa.spec.fields import FieldType, Form

Work = Literal["storage", "decode", "transform", "augment"]
Action = Literal["map", "filter", "expand"]

OPS: dict[str, type["Stage"]] = {}
SOURCES: dict[str, type["Source"]] = {}


def _digits_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def within(low: float, high: float = 1e9, *, closed: bool = True) -> Any:
    """Limits for a number, which text and booleans may not stand in for."""
    return Field(strict=True, le=high, ge=low if closed else None, gt=None if closed else low)


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_digits_as_text)]
Count = Annotated[int, within(1), Field(description="a whole number above zero")]


class Definition(BaseModel):
    """A frozen set of options that checks itself and raises `SpecError`."""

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
            message = not_known("option", option, cls.model_fields)
        elif option not in options:
            message = f'option "{option}" is missing. Add it.'
        else:
            if wanted := cls.model_fields[option].description:
                reason = f"must be {wanted}"
            message = f'option "{option}" {reason}, not {options[option]!r:.80}.'
        return SpecError(f"{cls.key}: {message}", (option,))

    def options(self, *without: str) -> dict[str, Any]:
        """The options as plain data. Defaults are left out, so that adding one changes nothing."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(without))


class Stage(Definition):
    """One op with its options."""

    work: ClassVar[Work] = "transform"
    accepts: ClassVar[tuple[Form, ...]]
    draws: ClassVar[int] = 0
    """How many random numbers the op takes for each sample."""
    endings: ClassVar[tuple[str, ...]] = ()
    """For a decoder, the endings of the files that it reads."""
    holds_gil: ClassVar[bool] = False
    """Whether processes may run it faster than threads."""

    name: Text = Field("", description="text")
    field: Text | None = Field(None, description="a field's name")
    fields: tuple[Text, ...] | None = Field(None, min_length=1, description="a list of names")
    """Instead of `field`: the op works on each of these, with the same random draws."""
    masks: tuple[Text, ...] | None = Field(None, description="a list of names")
    """Those of `fields` that are never blended. By default, any with "mask" in its name."""
    independent: Annotated[bool, Field(strict=True)] = Field(False, description="true or false")
    """Says that it is meant to draw apart from a like stage on another field."""

    def __init__(self, /, **options: Any) -> None:
        super().__init__(**{"name": self.key, **options})

    def __init_subclass__(cls, *, in_specs: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if in_specs and "key" in vars(cls):
            OPS[cls.key] = cls

    @property
    def action(self) -> Action:
        return "map"

    @property
    def declared_random(self) -> bool:
        return self.draws > 0

    def output(self, value: FieldType) -> FieldType:
        """What the op makes of `value`. Raises `SpecError` if it never could work on it."""
        return value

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
    """Where samples come from."""

    plain: ClassVar[bool] = False
    """Whether its samples are byte ranges of files, which cost no more to read than a shard's."""

    path: Text
    field: Text = Field("image", description="a name for the field")

    def __init_subclass__(cls, *, in_specs: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if in_specs:
            SOURCES[cls.key] = cls

    def types(self) -> dict[str, FieldType]:
        return {self.field: FieldType("bytes")}

    def identity(self) -> dict[str, Any]:
        """All that decides a sample's value. The path is left out, so data may move."""
        return self.options("path")

    def members(self) -> str | None:
        """A digest of which samples it has, if that is known without opening anything."""
        return None
