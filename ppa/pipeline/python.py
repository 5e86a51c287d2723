"""The stages that run a user's code: `python`, which calls a function, and users' own ops."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from ppa.errors import SpecError
from ppa.pipeline import user_code
from ppa.pipeline.definitions import Definition, Stage, StageKind
from ppa.pipeline.fields import ANY, FieldType, Image

if TYPE_CHECKING:
    from ppa.pipeline.dependency_scan import DependencyScan


@dataclass(frozen=True)
class StageTraits:
    """What running a user's stage showed: its randomness, thread safety and storability."""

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
class CodeDependencies:
    """The code, libraries and files that a user's function is seen to use without running it."""

    code: dict[str, str]
    """Digests of its code and of all that this reaches, by name."""
    libraries: frozenset[str]
    """The names of installed modules."""
    files: frozenset[str]
    """Those that it holds open. They are no part of `code`: a store records them as inputs."""


def promised_type(promise: str | None) -> FieldType:
    """The type that the option `returns` promises."""
    if promise is None:
        return ANY
    return Image((None, None, 3 if promise == "rgb" else 1), guessed=True)


class FunctionDefinition(Definition):
    """The base of the stages and sources that call a user's function, which `call` names.

    Options that ppa does not know are its arguments.
    """

    model_config = ConfigDict(extra="allow")

    call: Annotated[str | Callable[..., Any], BeforeValidator(user_code.absolute_reference)] = (
        Field(description="a function, such as my_ops.py:blur or package.module:blur")
    )

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_extra or {}

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The callable itself, which is imported at the first use."""
        return user_code.import_callable(self.call)

    def _scan(self) -> "DependencyScan":
        from ppa.pipeline.dependency_scan import DependencyScan

        return DependencyScan((self.function, sorted(self.arguments.items())))

    def current_code(self) -> dict[str, str]:
        """Digests of all that the function depends on now, by name."""
        return self._scan().digests

    def current_dependencies(self) -> CodeDependencies:
        from ppa.pipeline.dependency_scan import OPEN_FILES

        scan = self._scan()
        code = {name: it for name, it in scan.digests.items() if name != OPEN_FILES}
        return CodeDependencies(code, frozenset(scan.libraries), frozenset(scan.files))

    @functools.cached_property
    def dependencies(self) -> CodeDependencies:
        """Its dependencies at their first use, since running the function may change its state."""
        return self.current_dependencies()

    @property
    def code(self) -> dict[str, str]:
        return self.dependencies.code

    def forget(self, *names: str) -> None:
        """Have these cached properties worked out again at their next use."""
        for name in names:
            vars(self).pop(name, None)

    def options(self, *without: str) -> dict[str, Any]:
        call = self.call if isinstance(self.call, str) else user_code.callable_name(self.call)
        known = super().options("call", *self.arguments, *without)
        # A set's order and an object's address differ between processes, so only types show.
        shown = json.dumps(self.arguments, skipkeys=True, default=lambda it: type(it).__name__)
        return ({} if "call" in without else {"call": call}) | known | dict(json.loads(shown))


class Python(FunctionDefinition, Stage):
    """A stage that calls a user's function: `call(value, **arguments)`.

    With `fields`, the function gets a value for each. It returns as many, or a dict of new fields.
    """

    model_config = FunctionDefinition.model_config

    key = "python"
    draws = 1
    holds_gil = True
    # Options of ppa's own ops. Here these names are free for the function's keywords.
    masks: ClassVar[None] = None  # type: ignore[misc]
    independent: ClassVar[bool] = False  # type: ignore[misc]

    kind: Literal["map", "random", "filter", "expand"] = "map"
    random: Annotated[bool, Field(strict=True)] | None = Field(None, description="true or false")
    """None leaves it to ppa to find out."""
    returns: Literal["rgb", "grey"] | None = None
    """Promises 8-bit pixels, which lets the image ops after it run fused."""

    def __init__(self, call: object = None, /, **options: Any) -> None:
        options = options if call is None else {"call": call, **options}
        name = user_code.callable_name(options.get("call")) or self.key
        super().__init__(**{"name": name, **options})

    @property
    def stage_kind(self) -> StageKind:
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
                f"{self.name}: {user_code.callable_name(self.call)}{signature} does not fit "
                f"this stage's fields and options: {error}. Correct either."
            ) from None
        return wanted

    def output(self, value: FieldType) -> FieldType:
        return promised_type(self.returns)

    def identity(self) -> dict[str, Any]:
        unused = ["call", "random", *([] if self.declared_random else ["name"])]
        name = user_code.callable_name(self.call)
        return self.options(*unused) | {"call": name, "code": self.code}


class UserOp(Python, in_specs=False):
    """Wraps a user-defined op so that it is fingerprinted and inspected like a `python` stage.

    Its code counts in a store's fingerprint, it is inspected for hidden randomness, and it runs in
    worker processes.
    """

    wrapped: Stage = Field(exclude=True)

    @classmethod
    def wrapping(cls, op: Stage) -> "UserOp":
        kind = op.stage_kind
        method = getattr(op, {"filter": "keep", "expand": "expand"}.get(kind, "apply"))
        kind_name = "random" if kind == "map" and op.declared_random else kind
        places = {"name": op.name, "field": op.field, "fields": op.fields}
        return cls(
            call=method, wrapped=op, kind=kind_name, random=op.declared_random or None, **places
        )

    @property
    def op(self) -> Stage:
        return self.wrapped

    @property
    def takes_rng(self) -> bool:
        return False

    def _scan(self) -> "DependencyScan":
        from ppa.pipeline.dependency_scan import DependencyScan

        return DependencyScan(type(self.wrapped))

    def identity(self) -> dict[str, Any]:
        return {"call": self.wrapped.key, "options": self.wrapped.identity(), "code": self.code}
