"""The compiler, from a type-checked pipeline to a plan. It has four passes.

1. Reorder: crops move ahead of the ops that treat each pixel alone (`reorder.py`).
2. Lower: each stage becomes steps that know the types of their fields.
3. Detach: masks and boxes get steps of their own, ahead of the image ops that they follow.
4. Fuse: each run of image ops on one field becomes one kernel, wherever it stands.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ppa.engine.annotation_check import AnnotationCheck
from ppa.engine.buffers import ImagePool
from ppa.engine.fused import FusedImageOps
from ppa.engine.plan import Plan
from ppa.engine.python_step import PythonStep, Seeding, UserOpStep
from ppa.engine.reorder import reorder_stages
from ppa.engine.steps import (
    AnnotationStep,
    ChoiceStep,
    CopyStep,
    DecodeRegionStep,
    FusedStep,
    FusibleStep,
    OpStep,
    Step,
)
from ppa.engine.video import FusedClipOps
from ppa.ops.image_decoding import DecodeImage
from ppa.ops.image_kernel import (
    PIXELS,
    TENSORS,
    FusibleOp,
    ImageFormat,
    ImageKernel,
    InPlaceOp,
    PixelOp,
    window_ops,
)
from ppa.ops.normalize import Normalize
from ppa.pipeline import type_check
from ppa.pipeline.definitions import Stage, WorkKind
from ppa.pipeline.fields import ANY, Fields, Image, ImageTensor, Raster, Unknown
from ppa.pipeline.kinds import Choice, Fork, GeometricMap
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.python import Python, UserOp
from ppa.pipeline.video import frame_count, frame_type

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
    lowered = lowering.steps(pipeline.between(start, stop), pipeline.fields(max(start, 0)))
    steps = _detach_annotations(lowered)
    fused, runs = {}, _FusibleGroups.among(steps)
    for name, kind in pipeline.fields(stop).items() if output is not None else ():
        if isinstance(frame := frame_type(kind), Raster) and not kind.ragged_axes:
            last = tuple(runs.unfinished.get(name, []))
            image_format = (output or {}).get(name, _format_of(frame))
            fused[name] = FusedImageOps(last, frame, image_format)
            if frame is not kind:
                fused[name] = FusedClipOps(last, frame, image_format, frame_count(kind) or 0)
    taken = {id(step) for ops in fused.values() for step in ops.steps}
    separate = _fuse([step for step in steps if id(step) not in taken])
    return Plan(separate, fused, tuple(swaps), pipeline.before_packing(start))


def fields_in_format(pipeline: Pipeline, start: int, wanted: ImageFormat) -> BatchFormat:
    """The fields that can be written in `wanted`: those that a fused kernel normalises.

    As uint8 they are not normalised, which rules out erasing, and a later crop that may pad: no
    8-bit level stands for their values.
    """
    found = {}
    for name, ops in compile_plan(pipeline, start, output={}).fused.items():
        stages = [step.stage for step in ops.steps]
        first = next((n for n, stage in enumerate(stages) if isinstance(stage, Normalize)), None)
        later = stages[first:]
        needs_floats = any(isinstance(it, InPlaceOp) or getattr(it, "pads", False) for it in later)
        if first is not None and not (wanted.dtype == "uint8" and needs_floats):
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
            for image, annotations in type_check.newly_paired(stage, before, after).items():
                yield AnnotationStep(stage, self.pipeline.work_of(stage), image, annotations, ())
            before = after

    def _steps_of(self, stage: Stage, before: Fields, after: Fields) -> Iterator[Step]:
        default, work = self.pipeline.source.field, self.pipeline.work_of(stage)
        given = stage.inputs(default)
        if isinstance(stage, Python):
            check = AnnotationCheck.of(stage, self.pipeline, after)
            if isinstance(stage, UserOp):
                op = self._op_step(stage.op, before, after)
                yield UserOpStep(stage, work, given, after, self.seeding, check, op)
            else:
                yield PythonStep(stage, work, given, after, self.seeding, check)
        elif isinstance(stage, Choice):
            branches = tuple(
                _fuse(_detach_annotations(self.steps(it, before)))
                for it in stage.branches(given[0])
            )
            inner = [step for branch in branches for step in branch]
            touched = {n: it for n, it in before.items() if any(step.touches(n) for step in inner)}
            yield ChoiceStep(
                stage, work, branches, touched, after.get(next(iter(touched), ""), ANY)
            )
        elif isinstance(stage, Fork):
            copies = type_check.forked_fields(stage, before, default)
            yield CopyStep(stage, work, copies, stage.keep)
            theirs = [it for stages in stage.copies().values() for it in stages]
            yield from self.steps(theirs, type_check.types_after_copying(stage, before, default))
        else:
            yield self._op_step(stage, before, after)

    def _op_step(self, op: Stage, before: Fields, after: Fields) -> OpStep:
        names = type_check.own_inputs(op, before, self.pipeline.source.field)
        following = type_check.followers(op, before, self.pipeline.source.field)
        inputs = {name: before.get(name, ANY) for name in names}
        return OpStep(op, self.pipeline.work_of(op), inputs, following, after[names[0]])


def fusion_obstacle(step: FusibleStep) -> str | None:
    """Why the step can't be part of a fused kernel. None if it can."""
    if isinstance(step, OpStep) and not (isinstance(step.stage, FusibleOp) or _is_decoder(step)):
        return "it has a kernel of its own"
    if not step.inputs or any(isinstance(kind, Unknown) for kind in step.inputs.values()):
        return "the type of its input is not known in advance"
    if len(step.inputs) > 1 or any(stage.fields for stage in step.stages()):
        return "it works on several fields"
    (given,) = map(frame_type, step.inputs.values())
    if isinstance(step, ChoiceStep):
        on_pixels = isinstance(given, Image) and isinstance(frame_type(step.output), Image)
        on_pixels &= all(isinstance(stage, PixelOp | Choice) for stage in step.stages())
        return None if on_pixels else "it chooses among stages that are not ops on pixels"
    if isinstance(given, ImageTensor) and isinstance(step.stage, PixelOp):
        return None if step.stage.window_row() else "it pads floats"
    return None


def _detach_annotations(steps: Iterable[Step]) -> list[Step]:
    """The steps, with one `AnnotationStep` for each run of fusible ops that annotations follow."""
    made: list[Step] = []
    growing: dict[str, tuple[int, AnnotationStep]] = {}
    for step in steps:
        if not isinstance(step, FusibleStep) or fusion_obstacle(step):
            for image, (_, moves) in list(growing.items()):
                if any(map(step.touches, (image, *moves.annotations))):
                    del growing[image]
        elif isinstance(step, OpStep) and step.annotations:
            assert isinstance(step.stage, GeometricMap)
            (image,) = step.inputs
            first = AnnotationStep(step.stage, step.work, image, step.annotations, ())
            place, moves = growing.get(image, (len(made), first))
            moves = replace(moves, ops=(*moves.ops, step.stage))
            made[place : place + 1], growing[image] = [moves], (place, moves)
            step = replace(step, annotations={})
        made.append(step)
    return made


def _is_decoder(step: Step) -> bool:
    gives_image = isinstance(step, OpStep) and isinstance(step.output, Image)  # and no video
    return gives_image and isinstance(step.stage, DecodeImage) and step.stage.is_plain


def _kernel_stages(run: Sequence[FusibleStep]) -> list[Stage]:
    return [step.stage for step in run if not _is_decoder(step)]


@dataclass
class _FusibleGroups:
    """The groups of steps that one kernel can do: a decoder, and then built-in image ops.

    Steps on other fields may stand between those of a run.
    """

    all: list[list[FusibleStep]] = field(default_factory=list)
    unfinished: dict[str, list[FusibleStep]] = field(default_factory=dict)
    """By field, the run that no later step touches."""

    @classmethod
    def among(cls, steps: Sequence[Step]) -> "_FusibleGroups":
        runs = cls()
        for step in steps:
            if isinstance(step, FusibleStep) and not fusion_obstacle(step):
                runs._add(step)
            else:
                for name in list(filter(step.touches, runs.unfinished)):
                    del runs.unfinished[name]
        return runs

    def _add(self, step: FusibleStep) -> None:
        ((name, given),) = step.inputs.items()
        run = self.unfinished.get(name)
        # Floats can be cropped and flipped only by the kernel's window, which comes first.
        if run and isinstance(frame_type(given), ImageTensor) and isinstance(step.stage, PixelOp):
            ops = _kernel_stages([*run, step])
            run = run if window_ops(ops)[-1:] == [step.stage] else None
        if run is None:
            self.all.append(run := [])
        run.append(step)
        self.unfinished[name] = run


def _fuse(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The steps, with one in place of each run of several image ops."""
    replaced: dict[int, list[Step]] = {}
    for whole in _FusibleGroups.among(steps).all:
        run = [step for step in whole if not _is_decoder(step)]
        if len(whole) > 1 and isinstance(kind := run[-1].output, Raster) and kind.channels:
            ops, ((name, given),) = _kernel_stages(run), run[0].inputs.items()
            kernel = ImageKernel(ops, _format_of(kind), isinstance(given, Image))
            work: WorkKind = "augment" if any(op.declared_random for op in ops) else "transform"
            fused = FusedStep(ops[0], work, name, tuple(run), kernel, ImagePool())
            replaced |= {id(step): [] for step in whole}
            replaced[id(run[-1])] = [fused]
            if isinstance(decoder := whole[0].stage, DecodeImage):
                decodes = DecodeRegionStep(decoder, "decode", whole[0], fused)
                replaced[id(run[-1])].insert(0, decodes)
    return tuple(new for step in steps for new in replaced.get(id(step), [step]))
