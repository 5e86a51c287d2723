"""A run of `ppa forecast`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ppa.advice.advice import advise
from ppa.advice.query import AdviceQuery as AdviceQuestion
from ppa.errors import InputError
from ppa.flags import StrPath
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels import device_profile
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.options import ForecastOptions
from ppa.jobs.forecast.resources import predictor
from ppa.jobs.forecast.resources.predictor import ResourcePredictor
from ppa.jobs.forecast.resources.resource_forecast import forecast_resources
from ppa.jobs.forecast.resources.step_graph import StepGraph
from ppa.jobs.forecast.step_replay import DataParallelSetup
from ppa.jobs.forecast.step_time import predict_step_time
from ppa.jobs.scaling.communication import NetworkLink
from ppa.pipeline.user_code import callable_name
from ppa.results.recorder import RunWriter
from ppa.results.run import find_run
from ppa.tabular import Row, TabularResult
from ppa.units import format_count, format_number, format_rate

_DETAILS = ("operators", "resources", "assumptions", "db")


@dataclass(frozen=True)
class Forecast(TabularResult):
    """As a table, it is its `operators`. The `forecasts` view explains its figures."""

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
    fallback_share: float
    extrapolated_share: float
    samples_per_s: float
    target: float
    operators: list[Row] = field(repr=False)
    resources: dict[str, Any] = field(repr=False)
    assumptions: list[str] = field(repr=False)
    db: Path = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        figures = {it.name: getattr(self, it.name) for it in fields(self)[1:-1]}
        return {"run": self.run_id, "basis": "predicted", **figures}

    def _rows(self) -> list[Row]:
        return self.operators

    def _shown(self) -> tuple[str, Sequence[str]]:
        return f"{self.model} should take {format_number(self.step_ms)} ms a step.", ()


def load_device_profile(path: StrPath | None) -> DeviceProfile:
    if path is None and not Path(device_profile.DEFAULT_PROFILE_FILE).exists():
        raise InputError(
            f"there is no device profile here ({device_profile.DEFAULT_PROFILE_FILE}). Make one with: ppa calibrate"
        )
    return DeviceProfile.read(Path(path or device_profile.DEFAULT_PROFILE_FILE))


def load_predictor(path: StrPath | None) -> ResourcePredictor:
    own = Path(path or predictor.DEFAULT_PREDICTOR_FILE)
    return ResourcePredictor.read(own if path or own.exists() else predictor.BUNDLED_PREDICTOR)


def _assumptions(asked: ForecastOptions, profile: DeviceProfile) -> Iterator[str]:
    threads = f" with {format_count(profile.threads, 'thread')}" if profile.threads else ""
    yield f"Each rank has {profile.name}{threads}, as in {', '.join(profile.sources)}."
    update = {"sgd": "SGD with momentum", "adam": "Adam"}[asked.optimizer]
    yield f"It runs eagerly, updates with {update}, and never waits for data."
    if profile.overheads.assumed:
        us = format_number(sum(profile.overheads.host_us.values()))
        yield f"The host is assumed to take {us} µs an operator; a trace would tell."
    if asked.ranks > 1:
        rate, delay = format_rate(asked.link_bytes_per_s), format_number(1e6 * asked.latency_s)
        yield f"Each hop of {asked.method} has {rate} and {delay} µs."
        yield f"The target is for one node, of up to {asked.ranks_per_node} ranks."


def _loader_rate_per_core(db: Path, assumptions: list[str]) -> float | None:
    try:
        best = advise(run := find_run(db), AdviceQuestion.of(cpus=1)).best
    except InputError:
        return None
    rate = f"{format_number(best.samples_per_s)} samples a second on a core"
    assumptions.append(f"The loader is that of run {run.run_id}: {rate}, from {best.split}.")
    return best.samples_per_s


def run_forecast(
    asked: ForecastOptions, profile: DeviceProfile, learnt: ResourcePredictor, db: Path
) -> Forecast:
    entry, name = RunWriter(db, "forecast"), callable_name(asked.model)
    nodes = capture_step(asked.model, asked.batch_size, asked.optimizer, profile.is_gpu)
    link = NetworkLink(asked.latency_s, asked.link_bytes_per_s, overlaps=True)
    timing = predict_step_time(nodes, profile, DataParallelSetup(asked.ranks, asked.method, link))
    each = 1000 * asked.batch_size / timing.step_ms
    assumptions = list(_assumptions(asked, profile))
    a_core = None if asked.loader_cores else _loader_rate_per_core(db, assumptions)
    resources = forecast_resources(
        learnt, StepGraph.of(nodes), asked, profile,
        lambda rate: rate / a_core if a_core else asked.loader_cores,
    )  # fmt: skip
    result = Forecast(
        entry.run_id, name, profile.name, asked.batch_size, asked.ranks, asked.method,
        samples_per_s=each * asked.ranks, target=each * min(asked.ranks, asked.ranks_per_node),
        resources=resources, assumptions=assumptions, db=db, **timing._asdict(),
    )  # fmt: skip
    row = {key: it for key, it in vars(result).items() if key not in _DETAILS}
    options = asdict(replace(asked, model=name))
    entry.save(name, options, _forecasts=[row], _forecast_operators=result.operators)
    return result
