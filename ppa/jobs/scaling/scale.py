"""A run of `ppa scale`, of which what was measured is saved however it ends."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ppa import machine
from ppa.jobs.ranks.launch import run_ranks
from ppa.jobs.ranks.task import RankTask, is_secondary_rank
from ppa.jobs.scaling.measurements import ScalingMeasurements
from ppa.jobs.scaling.options import ScalingOptions
from ppa.jobs.scaling.rank_trials import run_rank_trials
from ppa.pipeline.user_code import callable_name
from ppa.progress import Progress
from ppa.results.recorder import RunWriter
from ppa.tabular import Row, TabularResult
from ppa.units import format_count, format_number, format_rate, format_size


@dataclass(frozen=True)
class Scaling(TabularResult):
    """As a table, it is its `rows`, which are those of the `scale_rows` view."""

    run_id: str
    model: str
    rows: list[Row] = field(repr=False)
    assumptions: list[str] = field(repr=False)
    measurements: ScalingMeasurements = field(repr=False)
    db: Path = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        size = self.measurements.gradient_bytes
        about = {"run": self.run_id, "model": self.model, "gradient_bytes": size}
        return about | {"rows": self.rows, "assumptions": self.assumptions}

    def _rows(self) -> list[Row]:
        return self.rows

    def _shown(self) -> tuple[str, Sequence[str]]:
        return f"Run {self.run_id} of {self.model}.", ()


def _assumptions(found: ScalingMeasurements) -> list[str]:
    plan = found.plan
    threads = format_count(max(machine.usable_cpus() // plan.world_size, 1), "core")
    each = "one GPU, with NCCL" if plan.on_gpu else f"{threads}, with gloo"
    said = [f"Each rank has {each}, and {format_size(found.gradient_bytes)} of gradients."]
    if plan.ranks[-1] > plan.most_ranks:
        said.append(
            f"There is room for {format_count(plan.most_ranks, 'rank')}, so more are predicted."
        )
        for method in plan.methods:
            if link := found.link(method):
                source = "--link" if plan.link_bytes_per_s else "as probed"
                delay = format_number(1e6 * link.latency_s)
                hop = f"{format_rate(link.bytes_per_s)} and {delay} µs"
                said.append(f"For {method}, each hop has {hop} ({source}).")
        if not plan.link_bytes_per_s and not found.links:
            said.append("No link could be probed, so nothing is predicted. Give --link.")
    return [*said, f"A target is for one node, of up to {plan.ranks_per_node} ranks."]


def measure_scaling(plan: ScalingOptions, db: Path, progress: Progress) -> Scaling | None:
    """Under torchrun, only rank 0 gets the result."""
    work = functools.partial(run_rank_trials, plan)
    task = RankTask(work, plan.world_size, plan.on_gpu, "use smaller --batch-sizes")
    if is_secondary_rank():
        run_ranks(task, lambda *_: None)
        return None
    name, found, entry = (
        callable_name(plan.model),
        ScalingMeasurements(plan),
        RunWriter(db, "scale"),
    )

    def report(kind: str, row: Row) -> None:
        if kind in ("trial", "link"):
            (found.trials if kind == "trial" else found.links).append(row)
            progress.advance(kind == "trial")
        else:
            found.gradient_bytes = row.get("gradient_bytes", found.gradient_bytes)
            found.too_large = row.get("batch_size")

    progress.begin(f"Timing {name}", plan.rounds * len(plan.cells()))
    with entry.ending(name, asdict(replace(plan, model=name))) as tables:
        try:
            run_ranks(task, report)
        finally:  # only now, since the ranks have had every core
            tables.update(_scale_trials=found.trials, _links=found.links, _scale_rows=found.rows())
    return Scaling(entry.run_id, name, tables["_scale_rows"], _assumptions(found), found, db)
