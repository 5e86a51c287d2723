"""The public functions that watch, explain and scale a training job."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ppa import flags
from ppa.errors import InputError
from ppa.flags import CommaList, Flag, Quantity, StrPath, database_path
from ppa.reporting.progress import show_progress
from ppa.units import parse_number, parse_rate, parse_time

if TYPE_CHECKING:
    from ppa.jobs.models import ModelReference
    from ppa.jobs.scaling.scale import Scaling
    from ppa.jobs.watch.diagnosis import Diagnosis
    from ppa.jobs.watch.rules.rule_set import Rules, Thresholds
    from ppa.jobs.watch.watch import Watch

_IF = "What if"


@flags.declares_flags
def watch(
    command: Sequence[StrPath] | str | None = None,
    *,
    interval: Annotated[Quantity, Flag("TIME", "Between readings of the system.")] = "500ms",
    patience: Annotated[Quantity, Flag("TIME", "How long a rule fires before it is told.")] = "10s",
    operators: Annotated[Quantity | None, Flag("N", "Run torch.profiler for N steps.")] = None,
    pause: Annotated[Quantity, Flag("TIME", "The longest pause for a measurement, or 0.")] = "30s",
    settings: "Thresholds" = (),
    rules: "Rules" = (),
    node: Annotated[str | None, Flag("NAME", "This node's name; else the host's.")] = None,
    db: StrPath | None = None,
    quiet: Annotated[bool, Flag(None, "Print no findings or summary.")] = False,
) -> "Watch":
    """Run a training job and record it, or without `command`, record a `with` block.

    `settings` are thresholds, such as `{"input_bound.percent": 5}`, and `rules` your own functions.
    `operators` is how many steps to run under `torch.profiler`.
    """
    from ppa.jobs.watch.rules.rule_set import RuleSet
    from ppa.jobs.watch.watch import Watch
    from ppa.jobs.watch.watched_run import WatchOptions
    from ppa.reporting.job import watch_printer

    interval_s = flags.parse_value("--interval", parse_time, interval)
    patience_s = flags.parse_value("--patience", parse_time, patience)
    steps = flags.parse_count("--operators", operators) if operators else 0
    pause_s = 0 if pause in (0, "0", "0s") else flags.parse_value("--pause", parse_time, pause)
    options = WatchOptions(database_path(db), interval_s, patience_s, steps, node, quiet, pause_s)
    watching = Watch(options, RuleSet.of(rules, settings), watch_printer(quiet))
    return watching if command is None else watching.run(command)


def diagnose(
    run: str | None = None,
    *,
    settings: "Thresholds" = (),
    rules: "Rules" = (),
    db: StrPath | None = None,
) -> "Diagnosis":
    """Sum up a watched job, by default the latest, and run the rules on it. Nothing is saved."""
    from ppa.jobs.watch.diagnosis import diagnose_job
    from ppa.jobs.watch.rules.rule_set import RuleSet

    return diagnose_job(database_path(db), run, RuleSet.of(rules, settings))


def merge(*sources: StrPath, db: StrPath | None = None) -> "Diagnosis":
    """Make one run of a job's nodes. Each is a run's id, or a results file for its latest watch."""
    from ppa.jobs.watch.merge import merge_runs

    return diagnose(merge_runs(database_path(db), list(map(str, sources))), db=db).saved()


@flags.declares_flags
def trace(
    *files: StrPath,
    batch_size: Annotated[
        Quantity | None, Flag("N", "Of a rank; else from recorded shapes.")
    ] = None,
    loader_rate: Annotated[Quantity | None, Flag("N", "A rank's samples a second.", _IF)] = None,
    kernel_speedup: Annotated[Quantity | None, Flag("N", "Kernels N times as fast.", _IF)] = None,
    comm_speedup: Annotated[Quantity | None, Flag("N", "The same for communication.", _IF)] = None,
    fuse: Annotated[CommaList | None, Flag("A,B", "Runs of these operators are one.", _IF)] = None,
    settings: "Thresholds" = (),
    rules: "Rules" = (),
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Diagnosis":
    """Read a job's profiler traces, explain its steps, and replay them with these changes."""
    from ppa.jobs.traces.trace import TraceOptions, import_traces
    from ppa.jobs.watch.diagnosis import diagnose_job
    from ppa.jobs.watch.rules.rule_set import RuleSet

    options = TraceOptions(
        None if batch_size is None else flags.parse_count("--batch-size", batch_size),
        flags.parse_optional("--loader-rate", parse_number, loader_rate),
        flags.parse_optional("--kernel-speedup", parse_number, kernel_speedup),
        flags.parse_optional("--comm-speedup", parse_number, comm_speedup),
        flags.parse_list("--fuse", fuse, str) if fuse else (),
    )
    rule_set, path = RuleSet.of(rules, settings), database_path(db)
    with show_progress(quiet) as progress:
        run = import_traces(list(map(Path, files)), options, rule_set.settings, path, progress)
    return diagnose_job(path, run, rule_set).saved()


@flags.declares_flags
def scale(
    model: "ModelReference",
    *,
    ranks: Annotated[CommaList | None, Flag("N,N", "To time or predict; else 1,2,4,8,64.")] = None,
    batch_sizes: Annotated[CommaList, Flag("N,N", "On one rank.")] = 16,
    methods: Annotated[CommaList, Flag("A,B", "Ways to update the weights.")] = "allreduce,p2p",
    scaling: Annotated[
        CommaList, Flag("A,B", "The batch for each rank, or shared.")
    ] = "weak,strong",
    rounds: Annotated[Quantity, Flag("N", "How often each setting is timed.")] = 3,
    duration: Annotated[Quantity, Flag("TIME", "For a setting in a round.")] = "1s",
    link: Annotated[Quantity | None, Flag("RATE", "Predict for this link; else as probed.")] = None,
    latency: Annotated[Quantity | None, Flag("TIME", "Of that link; else 20us.")] = None,
    ranks_per_node: Annotated[Quantity, Flag("N", "How many a --target feeds.")] = 8,
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Scaling | None":
    """Time a model on real ranks, and predict more of them. Under torchrun, rank 0 gets the result.

    `model` is a built-in one's name, or a function from a batch size to `(model, inputs, loss)`.
    """
    from ppa.jobs.models import resolve_model
    from ppa.jobs.ranks.task import UPDATE_METHODS, rank_capacity
    from ppa.jobs.scaling.options import DEFAULT_RANKS, SCALINGS, ScalingOptions
    from ppa.jobs.scaling.scale import measure_scaling

    def counts(flag: str, values: CommaList) -> tuple[int, ...]:
        return flags.parse_list(flag, values, lambda it: flags.parse_count(flag, it))

    if latency is not None and link is None:
        raise InputError("--latency describes a --link. Give that too, as in --link 100Gbit/s.")
    options = ScalingOptions(
        resolve_model(model),
        tuple(sorted({1, *counts("--ranks", DEFAULT_RANKS if ranks is None else ranks)})),
        tuple(sorted(counts("--batch-sizes", batch_sizes))),
        flags.parse_choices("--methods", methods, UPDATE_METHODS),
        flags.parse_choices("--scaling", scaling, SCALINGS),
        flags.parse_count("--rounds", rounds),
        flags.parse_value("--duration", parse_time, duration),
        flags.parse_optional("--link", parse_rate, link),
        flags.parse_optional("--latency", parse_time, latency),
        flags.parse_count("--ranks-per-node", ranks_per_node),
        **rank_capacity(),
    )
    with show_progress(quiet) as progress:
        return measure_scaling(options, database_path(db), progress)
