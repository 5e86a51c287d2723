"""The `python` stage, which runs a user's function."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from ppa.errors import SpecError
from ppa.spec import imports
from ppa.spec.fields import ANY, FieldType
from ppa.spec.registry import Action, Definition, Stage, Text

if TYPE_CHECKING:
    from ppa.spec.reach import Reach


@dataclass(frozen=True)
class Traits:
    """What running a stage has shown."""

    randomness: str | None = None
    """The evidence, as in "draws from NumPy's global generator"."""
    unseeded: bool = False
    """Its output differs between runs even when every generator in reach is seeded."""
    needs_process: bool = False
    """It uses a generator or changes its own state, so threads would race."""
    unstorable: str | None = None
    """Why its output can't be kept in a store."""
    too_few_runs: int | None = None
    """How often it ran, if it was too slow to run often enough to rule out rare randomness."""


@dataclass(frozen=True)
class Dependencies:
    """What a user's function depends on, as far as that shows without running it."""

    code: dict[str, str]
    """Digests of its code and of all that this reaches, by name."""
    libraries: frozenset[str]
    """The names of installed modules."""
    files: frozenset[str]
    """Those that it holds open. They are no part of `code`: a store records them as inputs."""


def returned(promise: str | None) -> FieldType:
    if promise is None:
        return ANY
    return FieldType("pixels", (None, None, 3 if promise == "rgb" else 1), guessed=True)


class Calling(Definition):
    """A definition that names a function. Options that ppa does not know are its arguments."""

    model_config = ConfigDict(extra="allow")

    call: Annotated[str | Callable[..., Any], BeforeValidator(imports.reference)] = Field(
        description="a function, such as my_ops.py:blur or package.module:blur"
    )

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_extra or {}

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The first use imports it."""
        return imports.resolve(self.call)

    def _reach(self) -> "Reach":
        from ppa.spec.reach import Reach

        return Reach((self.function, sorted(self.arguments.items())))

    def current_code(self) -> dict[str, str]:
        """Digests of all that the function depends on now, by name."""
        return self._reach().digests

    def current_dependencies(self) -> Dependencies:
        from ppa.spec.reach import OPEN_FILES

        reach = self._reach()
        code = {name: it for name, it in reach.digests.items() if name != OPEN_FILES}
        return Dependencies(code, frozenset(reach.libraries), frozenset(reach.files))

    @functools.cached_property
    def dependencies(self) -> Dependencies:
        """Taken at their first use, since running the function may change its state."""
        return self.current_dependencies()

    @property
    def code(self) -> dict[str, str]:
        return self.dependencies.code

    def forget(self, *names: str) -> None:
        """Have these cached properties worked out again at their next use."""
        for name in names:
            vars(self).pop(name, None)

    def options(self, *without: str) -> dict[str, Any]:
        call = self.call if isinstance(self.call, str) else imports.name_of(self.call)
        known = super().options("call", *self.arguments, *without)
        # A set's order and an object's address differ between processes, so only types show.
        shown = json.dumps(self.arguments, skipkeys=True, default=lambda it: type(it).__name__)
        return ({} if "call" in without else {"call": call}) | known | dict(json.loads(shown))


class Python(Calling, Stage):
    """Calls `call(value, **arguments)`, or with `fields`, `call(*values, **arguments)`."""

    model_config = Calling.model_config

    key = "python"
    accepts = ("any",)
    draws = 1
    holds_gil = True
    # Options of ppa's own ops. Here these names are free for the function's keywords.
    masks: ClassVar[None] = None  # type: ignore[misc]
    independent: ClassVar[bool] = False  # type: ignore[misc]

    kind: Literal["map", "random", "filter", "expand"] = "map"
    fields: tuple[Text, ...] | None = Field(None, min_length=1, description="a list of names")
    """The function returns as many values, or a dict of the fields that replace these."""
    random: Annotated[bool, Field(strict=True)] | None = Field(None, description="true or false")
    """None leaves it to ppa to find out."""
    returns: Literal["rgb", "grey"] | None = None
    """Promises 8-bit pixels, which lets the image ops after it run fused."""

    def __init__(self, call: object = None, /, **options: Any) -> None:
        options = options if call is None else {"call": call, **options}
        super().__init__(**{"name": imports.name_of(options.get("call")) or self.key, **options})

    @property
    def action(self) -> Action:
        return "map" if self.kind == "random" else self.kind

    @property
    def declared_random(self) -> bool:
        return self.kind == "random" if self.random is None else self.random

    @functools.cached_property
    def takes_rng(self) -> bool:
        """Whether the function has a parameter `rng` for ppa to fill. Also checks the others."""
        try:
            signature = inspect.signature(self.function)
        except (TypeError, ValueError):  # native functions may have none
            return False
        rng = signature.parameters.get("rng")
        wanted = (
            rng is not None and rng.default in (None, rng.empty) and "rng" not in self.arguments
        )
        try:
            signature.bind(*self.fields or "x", **self.arguments, **{"rng": None} if wanted else {})
        except TypeError as error:
            raise SpecError(
                f"{self.name}: {imports.name_of(self.call)}{signature} does not fit this stage's "
                f"fields and options: {error}. Correct either."
            ) from None
        return wanted

    def output(self, value: FieldType) -> FieldType:
        return value if self.action == "filter" else returned(self.returns)

    def identity(self) -> dict[str, Any]:
        unused = ["call", "random", *([] if self.declared_random else ["name"])]
        return {**self.options(*unused), "call": imports.name_of(self.call), "code": self.code}
