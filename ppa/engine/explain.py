"""A plan in words, as `ppa check` prints it: what is fused, what calls Python, and why."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from ppa.engine.compile import fusion_obstacle
from ppa.engine.plan import Plan
from ppa.engine.python_step import PythonStep
from ppa.engine.steps import (
    AnnotationStep,
    CopyStep,
    DecodeRegionStep,
    FusedStep,
    FusibleStep,
    Step,
)
from ppa.pipeline.fields import Raster
from ppa.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class PlanLine:
    """One step of a plan: the stages in it, how they run, and why."""

    stages: list[str]
    runs: Literal["fused", "alone", "Python", "on the batch"]
    why: str


def explain_plan(plan: Plan, pipeline: Pipeline) -> list[PlanLine]:
    lines = [_explain_step(step) for step in plan.steps if not _only_checks(step)]
    # Views with the same stages share a line, on which those have their short names.
    fields_of = defaultdict[tuple[str, ...], list[str]](list)
    for field, ops in plan.fused.items():
        if names := tuple(step.stage.name.replace(f".{field}.", ".") for step in ops.steps):
            fields_of[names].append(field)
    for names, fields in fields_of.items():
        written = fields[0] if len(fields) == 1 else f"each of {', '.join(fields)}"
        lines.append(PlanLine(list(names), "fused", f"one kernel writes {written} into the batch"))
    batched = [stage.name for stage in pipeline.batch_stages]
    return lines + [PlanLine([name], "on the batch", "it takes a whole batch") for name in batched]


def _only_checks(step: Step) -> bool:
    return isinstance(step, AnnotationStep) and not step.ops


def _explain_step(step: Step) -> PlanLine:
    name = step.stage.name
    if isinstance(step, PythonStep):
        return PlanLine([name], "Python", "it is your own code")
    if isinstance(step, FusedStep):
        names = [inner.stage.name for inner in step.steps]
        return PlanLine(names, "fused", f"one kernel makes each {step.field}")
    if isinstance(step, DecodeRegionStep):
        return PlanLine([name], "alone", "it decodes what the next kernel needs")
    if isinstance(step, AnnotationStep):
        why = f"one pass moves {', '.join(step.annotations)} as {step.field} will move"
        return PlanLine([op.name for op in step.ops], "fused", why)
    if isinstance(step, CopyStep):
        return PlanLine([name], "alone", f"it makes the fields {', '.join(step.copies)}")
    assert isinstance(step, FusibleStep)
    has_fixed_size = isinstance(step.output, Raster) and not step.output.ragged_axes
    otherwise = "no stage beside it can be fused" if has_fixed_size else "its output's size varies"
    return PlanLine([name], "alone", fusion_obstacle(step) or otherwise)
