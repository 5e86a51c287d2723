"""What a predictor says of one model: its bursts, the cores that they leave, and its own limits."""

from collections.abc import Callable, Iterator
from typing import Any

from ppa import machine
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.options import ForecastOptions
from ppa.jobs.forecast.resources.bursts import BURST_FIGURES, RESOURCES
from ppa.jobs.forecast.resources.collect import TrainingSetup
from ppa.jobs.forecast.resources.predictor import ResourcePredictor
from ppa.jobs.forecast.resources.step_graph import StepGraph
from ppa.tabular import Row
from ppa.units import format_count, format_number

_QUANTITY_NAMES = {
    "calls": "number of operators", "flops": "arithmetic", "bytes": "memory traffic",
    "kept_bytes": "activations", "gradient_bytes": "gradients",
}  # fmt: skip

CoresFor = Callable[[float], float | None]
"""How many cores the loader needs for so many samples a second, if that is known."""


def _differences(
    setting: TrainingSetup, asked: ForecastOptions, profile: DeviceProfile
) -> Iterator[str]:
    cpus = profile.threads or machine.usable_cpus()
    if profile.name != setting.device:
        yield f"on {profile.name}"
    elif not profile.is_gpu and cpus != setting.cpus:
        yield f"with {format_count(cpus, 'core')}"
    if asked.ranks != setting.ranks:
        yield f"of {format_count(asked.ranks, 'rank')}"
    if asked.method != setting.method:
        yield f"with {asked.method}"


def _warnings(
    it: ResourcePredictor, graph: StepGraph, asked: ForecastOptions, differences: list[str]
) -> Iterator[str]:
    if differences:
        yield (
            f"The forecast is for a job {' and '.join(differences)}, and these figures are not. "
            "On its machine, run: "
            f"ppa learn --adapt bundled --ranks {asked.ranks} --method {asked.method}"
        )
    if asked.optimizer != "sgd":
        yield "They were learnt with SGD, which keeps less state than this optimiser."
    outside = []
    for name, total in graph.totals.items():
        low, high = it.ranges[name]
        if not low <= total <= high:
            edge, which = (high, "most") if total > high else (low, "least")
            outside.append(
                f"its {_QUANTITY_NAMES[name]} ({format_number(total / max(edge, 1))}× the {which})"
            )
    if outside:
        yield f"The model lies outside those that were learnt on, in {', '.join(outside)}."


def _verdict(needed: float | None, in_bursts: float, on_average: float) -> str:
    if needed is None:
        return "unknown"
    if needed <= in_bursts:
        return "enough"
    return "between_bursts" if needed <= on_average else "short"


def _loader_cores(
    setting: TrainingSetup, compute: Row, batch_size: int, cores_for: CoresFor
) -> Row:
    step_ms = compute["burst_ms"] + compute["idle_ms"]
    in_bursts = max(setting.cpus - setting.ranks * compute["amount"], 0)
    busy = compute["burst_ms"] / step_ms
    on_average = in_bursts * busy + setting.cpus * (1 - busy)
    needed = cores_for(rate := 1000 * setting.ranks * batch_size / step_ms)
    return {
        "samples_per_s": rate, "cores_needed": needed, "cores_free_in_bursts": in_bursts,
        "cores_free_on_average": on_average, "verdict": _verdict(needed, in_bursts, on_average),
    }  # fmt: skip


def forecast_resources(
    it: ResourcePredictor,
    graph: StepGraph,
    asked: ForecastOptions,
    profile: DeviceProfile,
    cores_for: CoresFor,
) -> dict[str, Any]:
    predicted = zip(RESOURCES.items(), it.predict([graph])[0].tolist(), strict=True)
    figures = {
        name: {**dict(zip(BURST_FIGURES, three, strict=True)), "unit": unit}
        for (name, unit), three in predicted
    }
    differences = list(_differences(it.setting, asked, profile))
    loader = _loader_cores(it.setting, figures["compute"], asked.batch_size, cores_for)
    return figures | {
        "loader": loader | {"same_setting": not differences},
        "setting": it.setting.model_dump(),
        "learner": it.learner,
        "error": it.error,
        "warnings": list(_warnings(it, graph, asked, differences)),
    }
