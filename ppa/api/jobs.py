"""The public functions that watch, explain and scale a training job."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ppa.flags import CommaList, Quantity, StrPath
from ppa.reporting.progress import show_progress

if TYPE_CHECKING:
    from ppa.jobs.models import ModelReference
    from ppa.jobs.scaling.scale import Scaling
    from ppa.jobs.watch.diagnosis import Diagnosis
    from ppa.jobs.watch.rules.rule_set import Rules, Thresholds
    from ppa.jobs.watch.watch import Watch


def watch(
    command: Sequence[StrPath] | str | None = None,
    *,
    interval: Quantity = "500ms",
    patience: Quantity = "10s",
    operators: Quantity | None = None,
    settings: Thresholds = (),
    rules: Rules = (),
    node: str | None = None,
    db: StrPath | None = None,
    quiet: bool = False,
) -> Watch:
    """Run a training job and record it, or without `command`, record a `with` block.

    `settings` are thresholds, such as `{"input_bound.percent": 5}`, and `rules` your own functions.
    `operators` is how many steps to run under `torch.profiler`.
    """
    from ppa.jobs.watch.watch import Watch, WatchOptions
    from ppa.reporting.job import watch_printer
    from ppa.results.database import database_path

    wishes = WatchOptions.of(
        database_path(db), interval, patience, operators, settings, rules, node, quiet
    )
    watching = Watch(wishes, watch_printer(quiet))
    return watching if command is None else watching.run(command)


def diagnose(
    run: str | None = None,
    *,
    settings: Thresholds = (),
    rules: Rules = (),
    db: StrPath | None = None,
) -> Diagnosis:
    """Sum up a watched job, by default the latest, and run the rules on it. Nothing is saved."""
    from ppa.jobs.watch.diagnosis import diagnose_job
    from ppa.jobs.watch.rules.rule_set import RuleSet
    from ppa.results.database import database_path

    return diagnose_job(database_path(db), run, RuleSet.of(rules, settings))


def merge(*sources: StrPath, db: StrPath | None = None) -> Diagnosis:
    """Make one run of a job's nodes. Each is a run's id, or a results file for its latest watch."""
    from ppa.jobs.watch.merge import merge_runs
    from ppa.results.database import database_path

    return diagnose(merge_runs(database_path(db), list(map(str, sources))), db=db).saved()


def trace(
    *files: StrPath,
    batch_size: Quantity | None = None,
    loader_rate: Quantity | None = None,
    kernel_speedup: Quantity | None = None,
    comm_speedup: Quantity | None = None,
    fuse: CommaList | None = None,
    settings: Thresholds = (),
    rules: Rules = (),
    db: StrPath | None = None,
    quiet: bool = False,
) -> Diagnosis:
    """Read a job's profiler traces, explain its steps, and replay them with these changes."""
    from ppa.jobs.traces.trace import TraceOptions, import_traces
    from ppa.jobs.watch.diagnosis import diagnose_job
    from ppa.jobs.watch.rules.rule_set import RuleSet
    from ppa.results.database import database_path

    questions = TraceOptions.of(batch_size, loader_rate, kernel_speedup, comm_speedup, fuse)
    book, path = RuleSet.of(rules, settings), database_path(db)
    with show_progress(quiet) as progress:
        run = import_traces(list(map(Path, files)), questions, book.settings, path, progress)
    return diagnose_job(path, run, book).saved()


def scale(
    model: ModelReference,
    *,
    ranks: CommaList | None = None,
    batch_sizes: CommaList = 16,
    methods: CommaList = "allreduce,p2p",
    scaling: CommaList = "weak,strong",
    rounds: Quantity = 3,
    duration: Quantity = "1s",
    link: Quantity | None = None,
    latency: Quantity | None = None,
    ranks_per_node: Quantity = 8,
    db: StrPath | None = None,
    quiet: bool = False,
) -> Scaling | None:
    """Time a model on real ranks, and predict more of them. Under torchrun, rank 0 gets the result.

    `model` is a built-in one's name, or a function from a batch size to `(model, inputs, loss)`.
    """
    from ppa.jobs.ranks.task import rank_capacity
    from ppa.jobs.scaling.options import ScalingOptions
    from ppa.jobs.scaling.scale import measure_scaling
    from ppa.results.database import database_path

    plan = ScalingOptions.of(
        model, ranks=ranks, batch_sizes=batch_sizes, methods=methods, scaling=scaling,
        rounds=rounds, duration=duration, link=link, latency=latency, ranks_per_node=ranks_per_node,
        **rank_capacity(),
    )  # fmt: skip
    with show_progress(quiet) as progress:
        return measure_scaling(plan, database_path(db), progress)
