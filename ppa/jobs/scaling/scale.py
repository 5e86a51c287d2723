"""Running `ppa scale`. What was measured is saved however the run ends."""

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
from ppa.wording import spell


@dataclass(frozen=True)
class Scaling(TabularResult):
    """The result of `ppa scale`: a row for each configuration, as in the `scale_rows` view."""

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


def _assumptions(measured: ScalingMeasurements) -> list[str]:
    options = measured.options
    threads = format_count(max(machine.usable_cpus() // options.world_size, 1), "core")
    each = "one GPU, with NCCL" if options.on_gpu else f"{threads}, with gloo"
    lines = [f"Each rank has {each}, and {format_size(measured.gradient_bytes)} of gradients."]
    if options.ranks[-1] > options.most_ranks:
        room = format_count(options.most_ranks, "rank")
        lines.append(f"There is room for {room}, so more are predicted.")
        for method in options.methods:
            if link := measured.link(method):
                source = spell("--link") if options.link_bytes_per_s else "as probed"
                delay = format_number(1e6 * link.latency_s)
                hop = f"{format_rate(link.bytes_per_s)} and {delay} µs"
                lines.append(f"For {method}, each hop has {hop} ({source}).")
        if not options.link_bytes_per_s and not measured.links:
            lines.append(spell("No link could be probed, so nothing is predicted. Give --link."))
    return [*lines, f"A target is for one node, of up to {options.ranks_per_node} ranks."]


def measure_scaling(options: ScalingOptions, db: Path, progress: Progress) -> Scaling | None:
    """Time the model on real ranks, and predict the rest. Under torchrun, rank 0 gets it."""
    work = functools.partial(run_rank_trials, options)
    task = RankTask(work, options.world_size, options.on_gpu, "use smaller --batch-sizes")
    if is_secondary_rank():
        run_ranks(task, lambda *_: None)
        return None
    name, writer = callable_name(options.model), RunWriter(db, "scale")
    measured = ScalingMeasurements(options)

    def report(kind: str, row: Row) -> None:
        if kind in ("trial", "link"):
            (measured.trials if kind == "trial" else measured.links).append(row)
            progress.advance(kind == "trial")
        else:
            measured.gradient_bytes = row.get("gradient_bytes", measured.gradient_bytes)
            measured.too_large = row.get("batch_size")

    progress.begin(f"Timing {name}", options.rounds * len(options.timed_configs()))
    with writer.ending(name, asdict(replace(options, model=name))) as tables:
        try:
            run_ranks(task, report)
        finally:  # only now, since the ranks have had every core
            rows = measured.rows()
            tables.update(_scale_trials=measured.trials, _links=measured.links, _scale_rows=rows)
    return Scaling(writer.run_id, name, rows, _assumptions(measured), measured, db)
