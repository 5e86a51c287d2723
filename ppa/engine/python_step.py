"""The steps that run a user's code, with its generators seeded and its errors explained."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.error import URLError

import numpy as np

from ppa.engine.annotation_check import AnnotationCheck
from ppa.engine.draws import SampleDraws
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.steps import OpStep, Sample, Step, copy_if_view, copy_without, owned_copy, value_of
from ppa.errors import BadValueError, Error, ReadError
from ppa.pipeline.fields import Fields, Image, Raster, coerce, describe
from ppa.pipeline.kinds import Draws
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python
from ppa.pipeline.user_code import user_traceback
from ppa.pipeline.video import Video, VideoTensor

_IO_ERRORS = (FileNotFoundError, PermissionError, TimeoutError, ConnectionError, URLError)
OnDraw = Callable[[Python, str], None]
"""Told when a stage has drawn from a generator, and from which."""


@dataclass(frozen=True)
class Seeding:
    """Options for a Python step: whether to seed the random generators anew for each sample."""

    owns_generators: bool = False
    """Whether to seed them for each sample, which is safe only where no other thread uses them."""
    on_draw: OnDraw | None = None


def run_worker_init(pipeline: Pipeline) -> None:
    """Call the `worker_init_fn` of the pipeline's DataLoader, if this worker has not yet."""
    if pipeline.origin and pipeline.origin.worker_init:
        pipeline.origin.worker_init()


@dataclass(frozen=True)
class PythonStep(Step):
    """A step that calls a user's function."""

    stage: Python
    inputs: tuple[str, ...]
    outputs: Fields
    """The types of all fields after it."""
    seeding: Seeding
    annotation_check: AnnotationCheck

    @functools.cached_property
    def _generators(self) -> RandomGenerators:
        return RandomGenerators((self.stage.function, self.stage.arguments))

    def touches(self, field: str) -> bool:
        """With `fields`, a function may return any field."""
        return bool(self.stage.fields) or self.stage.stage_kind != "map" or field in self.inputs

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        own, on_draw = draws.tables[self.stage.name][row], self.seeding.on_draw
        # Outside the `try`, since a function that can't be imported is no fault of one sample.
        takes_rng, _ = self.stage.takes_rng, self.stage.function
        seed = int(own[0] * 2**53)
        if self.seeding.owns_generators:
            self._generators.seed(seed + 1)
        before = on_draw and self._generators.snapshot()
        rng = {"rng": np.random.default_rng(seed)} if takes_rng else {}
        try:
            made = self._call(sample, own, rng)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise explain_user_error(self.stage.name, error) from None
        for each in made:
            self.annotation_check.run(sample, each)
        if on_draw and before and (generator := self._generators.drawn_from(before)):
            on_draw(self.stage, generator)
        return made

    def _call(self, sample: Sample, draws: Draws, rng: dict[str, Any]) -> list[Sample]:
        stage = self.stage
        values = [copy_if_view(value_of(sample, name)) for name in self.inputs]
        result = stage.function(*values, **stage.arguments, **rng)
        if stage.stage_kind == "filter":
            if result is None:
                raise BadValueError("it returned None, where a filter returns True or False")
            return [sample] if result else []
        if stage.stage_kind == "expand":
            return [copy_without(sample, self.inputs) | self._as_fields(it) for it in result]
        made = {name: value for name, value in sample.items() if name not in self.inputs}
        return [made | self._as_fields(result)]

    def _as_fields(self, result: Any) -> Sample:
        field = self.stage.field or self.inputs[0]
        if result is None:
            raise BadValueError("it returned None, and not the new value")
        if self.stage.fields and isinstance(result, Mapping):
            fields = {str(name): owned_copy(value) for name, value in result.items()}
            for name in fields.keys() - {field}:  # native code trusts an image's type
                if isinstance(kind := self.outputs.get(name), Raster | Video | VideoTensor):
                    fields[name] = kind.check(fields[name])
        elif len(self.inputs) == 1:
            is_own = getattr(self.stage.function, "gives_own_values", False) is True
            fields = {field: result if is_own else owned_copy(result)}
        elif isinstance(result, tuple | list) and len(result) == len(self.inputs):
            fields = dict(zip(self.inputs, map(owned_copy, result), strict=True))
        else:
            wanted = f"a value for each of {', '.join(self.inputs)}"
            raise BadValueError(f"it must return {wanted}, but returned {describe(result)}")
        if promise := self.stage.returns:
            value = value_of(fields, field)
            fields[field] = coerce(value, [Image])
            if fields[field].shape[2] != (3 if promise == "rgb" else 1):
                raise BadValueError(f"it must return {promise} pixels, not {describe(value)}")
        return fields


@dataclass(frozen=True)
class UserOpStep(PythonStep):
    """A step that runs a user-defined op, and checks its output against the declared types."""

    op: OpStep

    def touches(self, field: str) -> bool:
        return self.op.touches(field)

    def _call(self, sample: Sample, draws: Draws, rng: dict[str, Any]) -> list[Sample]:
        names = [*self.op.inputs, *self.op.annotations]
        given = sample | {name: copy_if_view(value_of(sample, name)) for name in names}
        made = self.op.apply(given, draws[: self.op.stage.draws])
        if self.stage.stage_kind == "filter":
            return made
        return [it | {name: self._checked(name, it[name]) for name in names} for it in made]

    def _checked(self, field: str, value: Any) -> Any:
        if value is None:
            raise BadValueError("it returned None, and not the new value")
        try:
            return self.outputs[field].check(owned_copy(value))
        except BadValueError as error:
            raise BadValueError(
                f"what it returned does not have the type that its output() declares ({error})"
            ) from None


def explain_user_error(stage: str, error: Exception) -> Error:
    """An exception from a user's code, as a failed read or else as a bad value."""
    if _is_io(error):
        said = f"{stage} can't read: {error}. Check the file and its disk."
        return ReadError(f"{said}\n{user_traceback(error)}")
    return BadValueError(f"{type(error).__name__}: {error}".rstrip(".: "), user_traceback(error))


def _is_io(error: BaseException | None) -> bool:
    """Whether storage failed. Decoders raise `OSError` too, but with no error number."""
    if isinstance(error, _IO_ERRORS) or (isinstance(error, OSError) and error.errno):
        return True
    return error is not None and _is_io(error.__cause__)
