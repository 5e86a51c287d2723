"""The public functions that forecast a training job."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ppa import flags
from ppa.flags import Quantity, StrPath, database_path
from ppa.reporting.progress import show_progress
from ppa.units import parse_number, parse_rate, parse_time

if TYPE_CHECKING:
    from ppa.jobs.forecast.forecast import Forecast
    from ppa.jobs.forecast.kernels.calibrate import Calibration
    from ppa.jobs.forecast.resources.learn import Learnt
    from ppa.jobs.models import ModelReference


def calibrate(
    *files: StrPath,
    device: str | None = None,
    budget: Quantity = "90s",
    out: StrPath = "ppa-device.json",
    db: StrPath | None = None,
    quiet: bool = False,
) -> Calibration:
    """Write a device profile: from tables of kernel timings and traces, or else by timing here."""
    from ppa.jobs.forecast.kernels.calibrate import run_calibration

    budget_s, paths = flags.parse_value("--budget", parse_time, budget), list(map(Path, files))
    with show_progress(quiet) as progress:
        return run_calibration(paths, device, budget_s, Path(out), database_path(db), progress)


def forecast(
    model: ModelReference,
    *,
    batch_size: Quantity = 32,
    optimizer: str = "sgd",
    device_profile: StrPath | None = None,
    ranks: Quantity = 1,
    method: str = "allreduce",
    link: Quantity = "100Gbit/s",
    latency: Quantity | None = None,
    ranks_per_node: Quantity = 8,
    predictor: StrPath | None = None,
    loader_cores: Quantity | None = None,
    db: StrPath | None = None,
) -> Forecast:
    """Predict a model's step time and its use of resources, without doing its arithmetic."""
    from ppa.jobs import models
    from ppa.jobs.forecast.forecast import run_forecast
    from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
    from ppa.jobs.forecast.options import ForecastOptions
    from ppa.jobs.forecast.resources.predictor import ResourcePredictor
    from ppa.jobs.ranks.task import UPDATE_METHODS
    from ppa.jobs.scaling.communication import DEFAULT_LATENCY_S

    options = ForecastOptions(
        model=models.resolve_model(model),
        batch_size=flags.parse_count("--batch-size", batch_size),
        optimizer=flags.parse_choice("--optimizer", optimizer, models.OPTIMIZERS),
        ranks=flags.parse_count("--ranks", ranks),
        method=flags.parse_choice("--method", method, UPDATE_METHODS),
        link_bytes_per_s=flags.parse_value("--link", parse_rate, link),
        latency_s=flags.parse_optional("--latency", parse_time, latency) or DEFAULT_LATENCY_S,
        ranks_per_node=flags.parse_count("--ranks-per-node", ranks_per_node),
        loader_cores=flags.parse_optional("--loader-cores", parse_number, loader_cores),
    )
    profile = DeviceProfile.find(device_profile)
    return run_forecast(options, profile, ResourcePredictor.find(predictor), database_path(db))


def learn(
    *,
    ranks: Quantity = 2,
    method: str = "allreduce",
    models: Quantity | None = None,
    duration: Quantity = "500ms",
    adapt: StrPath | None = None,
    out: StrPath = "ppa-resources.json",
    db: StrPath | None = None,
    quiet: bool = False,
) -> Learnt:
    """Write a predictor of resource use, from generated models that are trained on real ranks.

    `adapt` is a predictor to start from, or "bundled". Models that `db` has are not run again.
    """
    from ppa.jobs.forecast.resources.learn import LearnOptions, run_learning

    options = LearnOptions.of(ranks, method, models, duration, adapt)
    with show_progress(quiet) as progress:
        return run_learning(options, Path(out), database_path(db), progress)
