"""Forecasts a job's CPU, memory and network use, and the cores that it leaves for the loader."""

from collections.abc import Iterator

from ppa import machine
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.options import ForecastOptions
from ppa.jobs.forecast.resources.bursts import BURST_FIGURES, RESOURCES
from ppa.jobs.forecast.resources.collect import TrainingSetup
from ppa.jobs.forecast.resources.predictor import ResourcePredictor
from ppa.jobs.forecast.resources.step_graph import StepGraph
from ppa.tabular import Row
from ppa.units import format_count, format_number
from ppa.wording import spell_command

_QUANTITY_NAMES = {
    "calls": "number of operators",
    "flops": "arithmetic",
    "bytes": "memory traffic",
    "kept_bytes": "activations",
    "gradient_bytes": "gradients",
}


def _differences(
    setting: TrainingSetup, options: ForecastOptions, profile: DeviceProfile
) -> Iterator[str]:
    cpus = profile.threads or machine.usable_cpus()
    if profile.name != setting.device:
        yield f"on {profile.name}"
    elif not profile.is_gpu and cpus != setting.cpus:
        yield f"with {format_count(cpus, 'core')}"
    if options.ranks != setting.ranks:
        yield f"of {format_count(options.ranks, 'rank')}"
    if options.method != setting.method:
        yield f"with {options.method}"


def _warnings(
    predictor: ResourcePredictor, graph: StepGraph, options: ForecastOptions, differences: list[str]
) -> Iterator[str]:
    if differences:
        setting = ("--ranks", str(options.ranks), "--method", options.method)
        yield (
            f"The forecast is for a job {' and '.join(differences)}, and these figures are not. "
            f"On its machine, run: {spell_command('ppa', 'learn', '--adapt', 'bundled', *setting)}"
        )
    if options.optimizer != "sgd":
        yield "They were learnt with SGD, which keeps less state than this optimiser."
    outside = []
    for name, total in graph.totals.items():
        low, high = predictor.ranges[name]
        if not low <= total <= high:
            edge, which = (high, "most") if total > high else (low, "least")
            ratio = format_number(total / max(edge, 1))
            outside.append(f"its {_QUANTITY_NAMES[name]} ({ratio}× the {which})")
    if outside:
        yield f"The model lies outside those that were learnt on, in {', '.join(outside)}."


def _verdict(needed: float | None, in_bursts: float, on_average: float) -> str:
    if needed is None:
        return "unknown"
    if needed <= in_bursts:
        return "enough"
    return "between_bursts" if needed <= on_average else "short"


def _loader_cores(
    setting: TrainingSetup, compute: Row, options: ForecastOptions, core_rate: float | None
) -> Row:
    step_ms = compute["burst_ms"] + compute["idle_ms"]
    in_bursts = max(setting.cpus - setting.ranks * compute["amount"], 0)
    busy = compute["burst_ms"] / step_ms
    on_average = in_bursts * busy + setting.cpus * (1 - busy)
    rate = 1000 * setting.ranks * options.batch_size / step_ms
    needed = rate / core_rate if core_rate else options.loader_cores
    return {
        "samples_per_s": rate,
        "cores_needed": needed,
        "cores_free_in_bursts": in_bursts,
        "cores_free_on_average": on_average,
        "verdict": _verdict(needed, in_bursts, on_average),
    }


def forecast_resources(
    predictor: ResourcePredictor,
    graph: StepGraph,
    options: ForecastOptions,
    profile: DeviceProfile,
    core_rate: float | None,
) -> Row:
    """Make `Forecast.resources`. `core_rate` is the samples a second that one core loads."""
    predicted = zip(RESOURCES.items(), predictor.predict([graph])[0].tolist(), strict=True)
    figures = {
        name: {**dict(zip(BURST_FIGURES, three, strict=True)), "unit": unit}
        for (name, unit), three in predicted
    }
    differences = list(_differences(predictor.setting, options, profile))
    loader = _loader_cores(predictor.setting, figures["compute"], options, core_rate)
    return figures | {
        "loader": loader | {"same_setting": not differences},
        "setting": predictor.setting.model_dump(),
        "learner": predictor.learner,
        "error": predictor.error,
        "warnings": list(_warnings(predictor, graph, options, differences)),
    }
