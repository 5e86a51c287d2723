"""The compiler, from a type-checked pipeline to a plan. It has three passes.

1. Reorder: crops move ahead of the ops that treat each pixel alone (`reorder.py`).
2. Lower: each stage becomes steps that know the types of their fields.
3. Fuse: each run of image ops on one field becomes one kernel, wherever it stands.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ppa.engine.fused import FusedImageOps
from ppa.engine.plan import Plan
from ppa.engine.python_step import PythonStep, Seeding, UserOpStep
from ppa.engine.reorder import reorder_stages
from ppa.engine.steps import ChoiceStep, CopyStep, FusedStep, OpStep, Step
from ppa.ops.color import Normalize
from ppa.ops.geometry import CenterCrop
from ppa.ops.image_decoding import DecodeImage
from ppa.ops.image_kernel import PIXELS, TENSORS, FusibleOp, ImageFormat, ImageKernel
from ppa.pipeline import type_check
from ppa.pipeline.definitions import Stage, WorkKind
from ppa.pipeline.fields import ANY, Fields, Image, Raster, Unknown
from ppa.pipeline.kinds import Choice, Fork, GeometricMap
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python, UserOp

BatchFormat = Mapping[str, ImageFormat]
"""By field, how the images lie in a batch. A field that is left out keeps its own format."""


def compile_plan(
    pipeline: Pipeline,
    start: int,
    stop: int | None = None,
    output: BatchFormat | None = None,
    seeding: Seeding | None = None,
) -> Plan:
    """The plan for the stages from `start` to `stop`.

    With an `output`, the images of a fixed size are written straight into a batch of that format.
    Without, the plan gives single samples.
    """
    pipeline, swaps = reorder_stages(pipeline, start, stop)
    lowering = _Lowering(pipeline, seeding or Seeding())
    steps = list(lowering.steps(pipeline.between(start, stop), pipeline.fields(max(start, 0))))
    fused, runs = {}, _FusibleGroups.among(steps)
    for name, kind in pipeline.fields(stop).items() if output is not None else ():
        if isinstance(kind, Raster) and not kind.ragged_axes:
            last = runs.unfinished.get(name, [])
            last = last[1:] if kind.channels != 3 and last and _is_decoder(last[0]) else last
            image_format = (output or {}).get(name, _format_of(kind))
            fused[name] = FusedImageOps(tuple(last), kind, image_format)
    taken = {id(step) for ops in fused.values() for step in ops.steps}
    return Plan(_fuse([step for step in steps if id(step) not in taken]), fused, tuple(swaps))


def fields_in_format(pipeline: Pipeline, start: int, wanted: ImageFormat) -> BatchFormat:
    """The fields that can be written in `wanted`: those that a fused kernel normalises.

    As uint8 they are not normalised, which rules out a later crop that may pad: no 8-bit level
    stands for its zeros.
    """
    found = {}
    for name, ops in compile_plan(pipeline, start, output={}).fused.items():
        stages = [step.stage for step in ops.steps]
        first = next((n for n, stage in enumerate(stages) if isinstance(stage, Normalize)), None)
        may_pad = any(isinstance(stage, CenterCrop) for stage in stages[first:])
        if first is not None and not (wanted.dtype == "uint8" and may_pad):
            found[name] = wanted
    return found


def _format_of(kind: Raster) -> ImageFormat:
    return PIXELS if isinstance(kind, Image) else TENSORS


@dataclass(frozen=True)
class _Lowering:
    """The compiler pass that turns a pipeline's stages into runnable `Step` objects."""

    pipeline: Pipeline
    seeding: Seeding

    def steps(self, stages: Iterable[Stage], before: Fields) -> Iterator[Step]:
        default = self.pipeline.source.field
        for stage in stages:
            is_source = stage.work == "storage"  # the types that a source declares are its output's
            after = before if is_source else type_check.types_after([stage], before, default)
            yield from self._steps_of(stage, before, after)
            before = after

    def _steps_of(self, stage: Stage, before: Fields, after: Fields) -> Iterator[Step]:
        default, work = self.pipeline.source.field, self.pipeline.work_of(stage)
        given = stage.inputs(default)
        if isinstance(stage, UserOp):
            op = self._op_step(stage.op, before, after)
            yield UserOpStep(stage, work, given, after, self.seeding, op)
        elif isinstance(stage, Python):
            yield PythonStep(stage, work, given, after, self.seeding)
        elif isinstance(stage, Choice):
            branches = (_fuse(list(self.steps(it, before))) for it in stage.branches(given[0]))
            yield ChoiceStep(stage, work, tuple(branches))
        elif isinstance(stage, Fork):
            copies = type_check.forked_fields(stage, before, default)
            yield CopyStep(stage, work, copies, stage.keep)
            inner = [it for stages in stage.copies().values() for it in stages]
            yield from self.steps(inner, type_check.types_after_copying(stage, before, default))
        else:
            yield self._op_step(stage, before, after)

    def _op_step(self, op: Stage, before: Fields, after: Fields) -> OpStep:
        names = type_check.own_inputs(op, before, self.pipeline.source.field)
        following = type_check.annotations_of(names, before) if isinstance(op, GeometricMap) else {}
        inputs = {name: before.get(name, ANY) for name in names}
        return OpStep(op, self.pipeline.work_of(op), inputs, following, after[names[0]])


def fusion_obstacle(step: OpStep) -> str | None:
    """Why the step can't be part of a fused kernel. None if it can."""
    if not (isinstance(step.stage, FusibleOp) or _is_decoder(step)):
        return "it has a kernel of its own"
    if step.annotations:
        return f"it also moves {' and '.join(step.annotations)}"
    if step.stage.fields:
        return "it works on several fields"
    if any(isinstance(kind, Unknown) for kind in step.inputs.values()):
        return "the type of its input is not known in advance"
    return step.stage.fusion_obstacle if isinstance(step.stage, FusibleOp) else None


def _is_decoder(step: OpStep) -> bool:
    return isinstance(step.stage, DecodeImage) and step.stage.is_plain


@dataclass
class _FusibleGroups:
    """The groups of steps that one kernel can do: a decoder, a resize, then crops and flips.

    Steps on other fields may stand between those of a run.
    """

    all: list[list[OpStep]] = field(default_factory=list)
    unfinished: dict[str, list[OpStep]] = field(default_factory=dict)
    """By field, the run that no later step touches."""

    @classmethod
    def among(cls, steps: Sequence[Step]) -> "_FusibleGroups":
        runs = cls()
        for step in steps:
            if isinstance(step, OpStep) and not fusion_obstacle(step):
                runs._add(step)
            else:
                for name in list(filter(step.touches, runs.unfinished)):
                    del runs.unfinished[name]
        return runs

    def _add(self, step: OpStep) -> None:
        (name,) = step.inputs
        run = self.unfinished.get(name)
        resizes = isinstance(step.stage, FusibleOp) and step.stage.resizes
        if run is None or (resizes and not _is_decoder(run[-1])):
            self.all.append(run := [])
        run.append(step)
        self.unfinished[name] = run


def _fuse(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The steps, with one in place of each run of several ops whose output has a fixed size."""
    replaced: dict[int, list[Step]] = {}
    for run in _FusibleGroups.among(steps).all:
        run = [step for step in run if not _is_decoder(step)]
        if len(run) > 1 and isinstance(kind := run[-1].output, Raster) and not kind.ragged_axes:
            ops = [step.stage for step in run if isinstance(step.stage, FusibleOp)]
            ((name, given),) = run[0].inputs.items()
            from_pixels = isinstance(given, Image)
            kernel = ImageKernel(ops, kind.channels or 0, _format_of(kind), from_pixels)
            height, width = (length or 0 for length in kind.size)
            work: WorkKind = "augment" if any(op.draws for op in ops) else "transform"
            fused = FusedStep(ops[0], work, name, tuple(run), kernel, (height, width))
            replaced |= {id(step): [] for step in run}
            replaced[id(run[-1])] = [fused]
    return tuple(new for step in steps for new in replaced.get(id(step), [step]))
