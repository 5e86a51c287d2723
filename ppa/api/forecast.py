"""The public functions that forecast a training job."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ppa import flags
from ppa.flags import Quantity, StrPath
from ppa.reporting.progress import show_progress
from ppa.units import parse_time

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
    from ppa.results.database import database_path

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
    from ppa.jobs.forecast.forecast import load_device_profile, load_predictor, run_forecast
    from ppa.jobs.forecast.options import ForecastOptions
    from ppa.results.database import database_path

    asked = ForecastOptions.of(
        model, batch_size=batch_size, optimizer=optimizer, ranks=ranks, method=method, link=link,
        latency=latency, ranks_per_node=ranks_per_node, loader_cores=loader_cores,
    )  # fmt: skip
    return run_forecast(
        asked, load_device_profile(device_profile), load_predictor(predictor), database_path(db)
    )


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
    from ppa.results.database import database_path

    lesson = LearnOptions.of(ranks, method, models, duration, adapt)
    with show_progress(quiet) as progress:
        return run_learning(lesson, Path(out), database_path(db), progress)
