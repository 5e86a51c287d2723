"""Runs `ppa forecast`: captures a step, predicts its time and resources, and saves them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ppa.advice.advice import advise
from ppa.advice.query import AdviceQuery
from ppa.errors import InputError
from ppa.flags import StrPath
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels.device_profile import DEFAULT_PROFILE_FILE, DeviceProfile
from ppa.jobs.forecast.measure import measure_step
from ppa.jobs.forecast.options import ForecastOptions
from ppa.jobs.forecast.resources.predictor import ResourcePredictor
from ppa.jobs.forecast.resources.resource_forecast import forecast_resources
from ppa.jobs.forecast.resources.step_graph import StepGraph
from ppa.jobs.forecast.step_time import DataParallelSetup, predict_step_time
from ppa.jobs.scaling.communication import NetworkLink
from ppa.pipeline.user_code import callable_name
from ppa.progress import Progress
from ppa.results.recorder import RunWriter
from ppa.results.run import find_run
from ppa.tabular import Row, TabularResult
from ppa.units import format_count, format_number, format_rate

_DETAILS = ("operators", "resources", "assumptions", "timing_note", "db")


@dataclass(frozen=True)
class Forecast(TabularResult):
    """A model's predicted step time, sample rate and resource use: what `ppa.forecast` returns.

    As a table, it is its `operators`. The `forecasts` view explains its figures.
    """

    run_id: str
    model: str
    device: str
    batch_size: int
    ranks: int
    method: str
    step_ms: float
    low_ms: float
    high_ms: float
    active_ms: float
    idle_ms: float
    exposed_comm_ms: float
    measured_share: float
    fallback_share: float
    extrapolated_share: float
    samples_per_s: float
    target: float
    operators: list[Row] = field(repr=False)
    resources: dict[str, Any] = field(repr=False)
    assumptions: list[str] = field(repr=False)
    timing_note: str | None = field(repr=False)
    db: Path = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        figures = {it.name: getattr(self, it.name) for it in fields(self)[1:-1]}
        return {"run": self.run_id, "basis": "predicted", **figures}

    def _rows(self) -> list[Row]:
        return self.operators

    def _shown(self) -> tuple[str, Sequence[str]]:
        return f"{self.model} should take {format_number(self.step_ms)} ms a step.", ()


def _assumptions(options: ForecastOptions, profile: DeviceProfile) -> Iterator[str]:
    threads = f" with {format_count(profile.threads, 'thread')}" if profile.threads else ""
    yield f"Each rank has {profile.name}{threads}, as in {', '.join(profile.sources)}."
    update = {"sgd": "SGD with momentum", "adam": "Adam"}[options.optimizer]
    yield f"It runs eagerly, updates with {update}, and never waits for data."
    if profile.overheads.assumed:
        us = format_number(sum(profile.overheads.host_us.values()))
        yield f"The host is assumed to take {us} µs an operator; a trace would tell."
    if options.ranks > 1:
        rate, delay = format_rate(options.link_bytes_per_s), format_number(1e6 * options.latency_s)
        yield f"Each hop of {options.method} has {rate} and {delay} µs."
        yield f"The target is for one node, of up to {options.ranks_per_node} ranks."


def _loader_rate_per_core(db: Path) -> tuple[float | None, list[str]]:
    """The samples a second that one core loads in the latest profile, and what that assumes."""
    try:
        best = advise(run := find_run(db), AdviceQuery.of(cpus=1)).best
    except InputError:
        return None, []
    rate = f"{format_number(best.samples_per_s)} samples a second on a core"
    assumption = f"The loader is that of run {run.run_id}: {rate}, from {best.split}."
    return best.samples_per_s, [assumption]


def run_forecast(
    options: ForecastOptions,
    profile_path: StrPath | None,
    predictor_path: StrPath | None,
    db: Path,
    progress: Progress,
) -> Forecast:
    profile, predictor = DeviceProfile.find(profile_path), ResourcePredictor.find(predictor_path)
    writer, name = RunWriter(db, "forecast"), callable_name(options.model)
    calls = capture_step(options.model, options.batch_size, options.optimizer, profile.is_gpu)
    note, path = None, Path(profile_path or DEFAULT_PROFILE_FILE)
    if options.measure != "none":
        profile, note = measure_step(
            calls,
            profile,
            path,
            again=options.measure == "all",
            budget_s=options.budget_s,
            progress=progress,
        )
    link = NetworkLink(options.latency_s, options.link_bytes_per_s, overlaps=True)
    step = predict_step_time(calls, profile, DataParallelSetup(options.ranks, options.method, link))
    rank_rate = 1000 * options.batch_size / step.step_ms
    core_rate, about_loader = (None, []) if options.loader_cores else _loader_rate_per_core(db)
    result = Forecast(
        *(writer.run_id, name, profile.name, options.batch_size, options.ranks, options.method),
        **step._asdict(),
        samples_per_s=rank_rate * options.ranks,
        target=rank_rate * min(options.ranks, options.ranks_per_node),
        resources=forecast_resources(predictor, StepGraph.of(calls), options, profile, core_rate),
        assumptions=[*_assumptions(options, profile), *about_loader],
        timing_note=note,
        db=db,
    )
    row = {key: it for key, it in vars(result).items() if key not in _DETAILS}
    saved_options = asdict(replace(options, model=name))
    writer.save(name, saved_options, _forecasts=[row], _forecast_operators=result.operators)
    return result
