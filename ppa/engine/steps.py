"""One stage, ready to run. It takes a sample and its draws, and gives none, one or many."""

import copy
import functools
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any
from urllib.error import URLError

import numpy as np

from ppa.engine.generators import Generators
from ppa.errors import BadValueError, Error, ReadError
from ppa.ops.coerce import coerce, describe
from ppa.ops.table import Draws, function_for
from ppa.spec.fields import ANY, FieldType
from ppa.spec.flow import CROPS
from ppa.spec.imports import users_traceback
from ppa.spec.pipeline import Pipeline
from ppa.spec.python import Python
from ppa.spec.registry import Stage

Sample = dict[str, Any]
Spent = Counter[str]
"""Nanoseconds of CPU time, by kind of work."""
OnDraw = Callable[[Python, str], None]
"""Told when a stage has drawn from a generator, and from which."""


class Step:
    """An op of ppa's own."""

    def __init__(self, pipeline: Pipeline, stage: Stage, before: Mapping[str, FieldType]) -> None:
        self.stage, self.work = stage, pipeline.work_of(stage)
        self.field, self.given = pipeline.field_of(stage), pipeline.fields_of(stage)
        self.takes = before.get(self.field, ANY)

    @functools.cached_property
    def _op(self) -> Callable[[Any, Draws], Any]:
        return functools.partial(function_for(self.stage), self.stage)

    def _value(self, sample: Sample, name: str) -> Any:
        if name not in sample:
            raise BadValueError(f'the sample has no field "{name}", only {", ".join(sample)}')
        return sample[name]

    def __call__(self, sample: Sample, draws: Draws) -> list[Sample]:
        value = self._value(sample, self.field)
        value = coerce(value, self.stage.accepts) if self.takes.form == "any" else value
        made = self._op(value, draws)
        if self.stage.action == "map":
            return [{**sample, self.field: made}]
        return [self._rest(sample) | {self.field: value} for value in made]

    def _rest(self, sample: Sample) -> Sample:
        """The fields that the stage is not given. Each sample of an expansion gets its own."""
        keep = _own if self.stage.action == "expand" else lambda value: value
        return {name: keep(value) for name, value in sample.items() if name not in self.given}


class SharedDrawsStep(Step):
    """An op of ppa's own on several fields, such as an image and its mask, that share draws."""

    def __init__(self, pipeline: Pipeline, stage: Stage, before: Mapping[str, FieldType]) -> None:
        super().__init__(pipeline, stage, before)
        self.takes = ANY  # which keeps it out of a fused pass, as that writes one field
        self._steps = [Step(pipeline, stage.on_field(name), before) for name in self.given]

    def __call__(self, sample: Sample, draws: Draws) -> list[Sample]:
        if self.stage.key in CROPS:
            sizes = {name: self._size(self._value(sample, name)) for name in self.given}
            if len(set(sizes.values())) > 1:
                listed = " and ".join(f"{name} is {w}×{h}" for name, (h, w) in sizes.items())
                raise BadValueError(f"{listed}, so one window can't fit all; resize them first")
        for step in self._steps:
            (sample,) = step(sample, draws)
        return [sample]

    def _size(self, value: Any) -> tuple[int, ...]:
        image = coerce(value, self.stage.accepts)
        return tuple(image.shape[:2] if image.dtype == np.uint8 else image.shape[1:])


def _own(value: Any) -> Any:
    """A copy that nothing else can change, laid out as a store would give it back."""
    if isinstance(value, np.ndarray):
        return (np.asarray(value) if isinstance(value, np.memmap) else value).copy()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # `contiguous()` would turn a mask or boxes into a plain tensor, which transforms pass by.
        is_dense = value.layout == torch.strided and not value.is_nested
        clone = value.clone(memory_format=torch.contiguous_format) if is_dense else value.clone()
        vars(clone).update(vars(value) | vars(clone))
        return clone
    if isinstance(value, memoryview):
        return bytes(value)
    if hasattr(value, "getpixel"):  # this also makes Pillow read a file that it only opened
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, list | dict | tuple | bytearray) else value


class Call(Step):
    """A user's function. With `seeds`, the generators in its reach are seeded for each sample."""

    stage: Python
    seeds = False
    on_draw: OnDraw | None = None

    @functools.cached_property
    def generators(self) -> Generators:
        return Generators((self.stage.function, self.stage.arguments))

    def __call__(self, sample: Sample, draws: Draws) -> list[Sample]:
        stage, seed = self.stage, int(draws[0] * 2**53)
        values = [detached(self._value(sample, name)) for name in self.given]
        rng = {"rng": np.random.default_rng(seed)} if stage.takes_rng else {}
        function = stage.function
        if self.seeds:
            self.generators.seed(seed + 1)
        before = self.on_draw and self.generators.snapshot()
        try:
            made = self._samples(sample, function(*values, **stage.arguments, **rng))
        except (Error, MemoryError):
            raise
        except Exception as error:
            if _is_io(error):
                raise ReadError(
                    f"{stage.name} can't read: {error}. Check the file and its disk.\n"
                    + users_traceback(error)
                ) from None
            reason = f"{type(error).__name__}: {error}".rstrip(".: ")
            raise BadValueError(reason, users_traceback(error)) from None
        if self.on_draw and before and (generator := self.generators.drawn_from(before)):
            self.on_draw(stage, generator)
        return made

    def _samples(self, sample: Sample, result: Any) -> list[Sample]:
        if self.stage.action == "filter":
            if result is None:
                raise BadValueError("it returned None, where a filter returns True or False")
            return [sample] if result else []
        results = [result] if self.stage.action == "map" else result
        return [self._rest(sample) | self._fields(each) for each in results]

    def _fields(self, result: Any) -> Sample:
        if result is None:
            raise BadValueError("it returned None, and not the new value")
        if self.stage.fields and isinstance(result, Mapping):
            fields = {str(name): _own(value) for name, value in result.items()}
        elif len(self.given) == 1:
            fields = {self.field: _own(result)}
        elif isinstance(result, tuple | list) and len(result) == len(self.given):
            fields = dict(zip(self.given, map(_own, result), strict=True))
        else:
            wanted = f"a value for each of {', '.join(self.given)}"
            raise BadValueError(f"it must return {wanted}, but returned {describe(result)}")
        if promise := self.stage.returns:
            value = self._value(fields, self.field)
            fields[self.field] = coerce(value, ["pixels"])
            if fields[self.field].shape[2] != (3 if promise == "rgb" else 1):
                raise BadValueError(f"it must return {promise} pixels, not {describe(value)}")
        return fields


def _is_io(error: BaseException | None) -> bool:
    """Decoders raise a plain `OSError` too, but with no error number."""
    if isinstance(
        error, FileNotFoundError | PermissionError | TimeoutError | ConnectionError | URLError
    ):
        return True
    if isinstance(error, OSError) and error.errno:
        return True
    return error is not None and _is_io(error.__cause__)


def detached(value: Any) -> Any:
    """Users may write to what they are given, and a view may be of the store's cache."""
    is_view = isinstance(value, np.ndarray) and not value.flags.owndata
    return _own(value) if is_view or isinstance(value, memoryview) else value
