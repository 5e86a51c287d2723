"""Steps: the compiled form of stages. A step takes one sample, and gives none, one or many."""

import contextlib
import copy
import functools
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppa.engine.buffers import ImagePool, PooledMemory
from ppa.engine.draws import SampleDraws
from ppa.errors import BadValueError, SampleError
from ppa.ops.image_decoding import DecodeImage, decode_window
from ppa.ops.image_kernel import DrawTables, ImageKernel, PreparedImages
from ppa.pipeline.definitions import Stage, WorkKind
from ppa.pipeline.fields import (
    Annotation,
    Fields,
    FieldType,
    ImageWindow,
    Unknown,
    coerce,
    image_size,
)
from ppa.pipeline.kinds import Choice, Draws, Filter, FlatMap, GeometricMap, ObjectFilter
from ppa.pipeline.lazy import whole
from ppa.pipeline.objects import follow_image, keep_objects
from ppa.pipeline.video import FramewiseOp

Sample = dict[str, Any]
CpuTimes = Counter[str]
"""Nanoseconds of CPU time, by kind of work."""


@dataclass(frozen=True)
class Step(ABC):
    """One stage, or a few fused ones, ready to run on a sample."""

    stage: Stage
    """Errors and stalls are reported under its name."""
    work: WorkKind

    def run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        """What it makes of the sample whose draws are at `row`.

        A `SampleError` from here names the stage, but not yet the sample.
        """
        try:
            return self._run(sample, draws, row)
        except BadValueError as error:
            raise SampleError("", self.stage.name, str(error), "", error.traceback) from None

    @abstractmethod
    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]: ...

    @abstractmethod
    def touches(self, field: str) -> bool:
        """Whether it may read, change or drop this field."""

    def stages(self) -> Iterator[Stage]:
        """Every stage that it runs."""
        yield self.stage


@dataclass(frozen=True)
class OpStep(Step):
    """A step that runs one op: on its field or fields, and on the annotations that follow them."""

    inputs: Fields
    annotations: Mapping[str, Annotation]
    output: FieldType
    """Of its first field."""

    @functools.cached_property
    def _ops(self) -> dict[str, Any]:
        several = self.stage.fields
        ops = {name: self.stage.on_field(name) if several else self.stage for name in self.inputs}
        return {name: FramewiseOp.where_needed(op, self.inputs[name]) for name, op in ops.items()}

    def touches(self, field: str) -> bool:
        return self.stage.stage_kind != "map" or field in self.inputs or field in self.annotations

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        return self.apply(sample, draws.tables[self.stage.name][row])

    def apply(self, sample: Sample, draws: Draws) -> list[Sample]:
        """As `run`, given this stage's own draws."""
        stage, values = self.stage, {}
        for name, kind in self.inputs.items():
            value = value_of(sample, name)
            values[name] = value = coerce(value, stage.accepts) if type(kind) is Unknown else value
        if stage.stage_kind != "map":
            if isinstance(stage, Filter):
                return [sample] if stage.keep(value, draws) else []
            assert isinstance(stage, FlatMap)
            return [copy_without(sample, values) | {name: it} for it in stage.expand(value, draws)]
        if isinstance(stage, ObjectFilter):
            rows = {
                name: coerce(value_of(sample, name), [type(kind)])
                for name, kind in self.annotations.items()
            }
            return [sample | keep_objects(rows, stage.keep(rows[stage.field], draws))]
        if (
            len(values) > 1
            and isinstance(stage, GeometricMap)
            and stage.chooses in ("window", "warp")
        ):
            _require_one_size(values)
        made = {name: op.apply(values[name], draws) for name, op in self._ops.items()}
        for name, image in values.items() if self.annotations else ():
            assert isinstance(stage, GeometricMap)
            own = {it: kind for it, kind in self.annotations.items() if kind.image == name}
            given = {it: value_of(sample, it) for it in own}
            made |= follow_image(given, own, [stage.window(image_size(image), draws)])
        return [sample | made]


@dataclass(frozen=True)
class AnnotationStep(Step):
    """A step that moves an image's annotations through the geometric ops that come next.

    It needs only the image's size, so those ops can then be fused. A mask is moved in one pass.
    With no ops, it checks that the annotations fit the image, and clips the boxes.
    """

    field: str
    annotations: Mapping[str, Annotation]
    ops: tuple[GeometricMap, ...]

    def touches(self, field: str) -> bool:
        return field == self.field or field in self.annotations

    def stages(self) -> Iterator[Stage]:
        return iter(())

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        size, moves = image_size(value_of(sample, self.field)), []
        for op in self.ops:
            try:
                moves.append(move := op.window(size, draws.tables[op.name][row]))
            except BadValueError as error:
                raise SampleError("", op.name, str(error), "") from None
            size = move.output_size
        given = {name: value_of(sample, name) for name in self.annotations}
        return [sample | follow_image(given, self.annotations, moves or [ImageWindow.whole(size)])]


def _require_one_size(images: Sample) -> None:
    sizes = {name: image_size(image) for name, image in images.items()}
    if len(set(sizes.values())) > 1:
        listed = " and ".join(f"{name} is {w}×{h}" for name, (h, w) in sizes.items())
        raise BadValueError(f"{listed}, so one window can't fit all; resize them first")


@dataclass(frozen=True)
class FusedStep(Step):
    """A step that runs several image ops as one kernel, where other steps have yet to follow."""

    field: str
    steps: tuple["OpStep | ChoiceStep", ...]
    """The separate ops, which deal with an image that needs padding or is at fault."""
    kernel: ImageKernel
    pool: ImagePool

    def touches(self, field: str) -> bool:
        return field == self.field

    def stages(self) -> Iterator[Stage]:
        return (stage for step in self.steps for stage in step.stages())

    @functools.cached_property
    def _names(self) -> list[str]:
        return [stage.name for stage in self.stages()]

    def own_draws(self, draws: SampleDraws, row: int) -> DrawTables:
        return {name: draws.tables[name][row : row + 1] for name in self._names}

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        own = self.own_draws(draws, row)
        if isinstance(region := sample[self.field], _PreparedRegion):
            image = self.kernel.apply_at(region.address, region.prepared, own, self.pool.empty)
            return [sample | {self.field: image}]
        with contextlib.suppress(BadValueError):
            if (made := self.kernel.apply(sample[self.field], own, self.pool.empty)) is not None:
                return [sample | {self.field: made}]
        return _run_maps(self.steps, sample, draws, row)


class _PreparedRegion(NamedTuple):
    """What a `DecodeRegionStep` leaves in a field for the step that follows it."""

    address: int
    prepared: PreparedImages
    owner: object
    """Keeps the pixels alive."""


@dataclass(frozen=True)
class DecodeRegionStep(Step):
    """A step that decodes only what the `FusedStep` straight after it needs of a JPEG."""

    stage: DecodeImage
    whole: Step
    """For any other file."""
    following: FusedStep

    def touches(self, field: str) -> bool:
        return self.following.touches(field)

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        fused = self.following
        file = value_of(sample, fused.field)
        regions = self.stage.jpeg_regions([file], None, lambda size: np.empty(size, np.uint8))
        with contextlib.suppress(BadValueError):  # which the separate ops raise again
            for size in regions.sizes.values():
                prepared = fused.kernel.prepare(np.array([(*size, 3)]), fused.own_draws(draws, row))
                if prepared and (address := decode_window(regions, 0, prepared.windows[0])):
                    return [sample | {fused.field: _PreparedRegion(address, prepared, regions)}]
        return self.whole.run(sample, draws, row)


@dataclass(frozen=True)
class ChoiceStep(Step):
    """A step that runs one of several lists of steps, as `maybe` and `one_of` do."""

    stage: Choice
    branches: tuple[tuple[Step, ...], ...]
    inputs: Fields
    """The fields that any branch touches."""
    output: FieldType
    """Of the first of those."""

    def touches(self, field: str) -> bool:
        return any(step.touches(field) for branch in self.branches for step in branch)

    def stages(self) -> Iterator[Stage]:
        yield self.stage
        yield from (it for branch in self.branches for step in branch for it in step.stages())

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        chosen = self.stage.choose(draws.tables[self.stage.name][row])
        return _run_maps(self.branches[chosen], sample, draws, row)


FusibleStep = OpStep | ChoiceStep


def _run_maps(
    steps: tuple[Step, ...], sample: Sample, draws: SampleDraws, row: int
) -> list[Sample]:
    for step in steps:
        (sample,) = step.run(sample, draws, row)
    return [sample]


@dataclass(frozen=True)
class CopyStep(Step):
    """A step that copies fields under new names, for the `views` op to augment separately."""

    copies: Mapping[str, str]
    """Each new field, with the one that it copies."""
    keeps_originals: bool

    def touches(self, field: str) -> bool:
        return field in self.copies or field in self.copies.values()

    def _run(self, sample: Sample, draws: SampleDraws, row: int) -> list[Sample]:
        gone = set() if self.keeps_originals else set(self.copies.values())
        if taken := (sample.keys() - gone) & self.copies.keys():
            raise BadValueError(f'the sample has a field "{min(taken)}" already')
        made = dict(sample)
        for name, original in self.copies.items():
            # An array's view is enough: ops never write to it, and users' code gets a copy of it.
            if isinstance(value := value_of(sample, original), np.ndarray):
                made[name], made[original] = value.view(), value.view()
            else:
                made[name] = owned_copy(value)
        for original in gone - self.copies.keys():
            del made[original]
        return [made]


def value_of(sample: Sample, field: str) -> Any:
    if field not in sample:
        raise BadValueError(f'the sample has no field "{field}", only {", ".join(sample)}')
    return sample[field]


def copy_without(sample: Sample, fields: Any) -> Sample:
    """The sample's other fields, copied, so that each sample of an expansion has its own."""
    return {name: owned_copy(value) for name, value in sample.items() if name not in fields}


def owned_copy(value: Any) -> Any:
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


def copy_if_view(value: Any) -> Any:
    """The value as a user may have it, and write to it. A view may be of the store's cache."""
    value = whole(value)
    is_view = isinstance(value, np.ndarray) and not value.flags.owndata
    is_view = is_view and not isinstance(value.base, PooledMemory)
    return owned_copy(value) if is_view or isinstance(value, memoryview) else value
