"""The public functions that forecast a training job."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ppa import flags
from ppa.flags import Flag, Quantity, StrPath, database_path
from ppa.reporting.progress import show_progress
from ppa.units import parse_number, parse_rate, parse_time

if TYPE_CHECKING:
    from ppa.jobs.forecast.forecast import Forecast
    from ppa.jobs.forecast.kernels.calibrate import Calibration
    from ppa.jobs.forecast.resources.learn import Learnt
    from ppa.jobs.models import ModelReference

_RANKS, _RESOURCES = "More ranks", "Resources"


@flags.declares_flags
def calibrate(
    *files: StrPath,
    device: Annotated[str | None, Flag("NAME", "cpu or cuda; or one that the files name.")] = None,
    budget: Annotated[Quantity, Flag("TIME", "How long timing this machine takes.")] = "90s",
    out: StrPath = "ppa-device.json",
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Calibration":
    """Write a device profile: from tables of kernel timings and traces, or else by timing here."""
    from ppa.jobs.forecast.kernels.calibrate import run_calibration

    budget_s, paths = flags.parse_value("--budget", parse_time, budget), list(map(Path, files))
    with show_progress(quiet) as progress:
        return run_calibration(paths, device, budget_s, Path(out), database_path(db), progress)


@flags.declares_flags
def forecast(
    model: "ModelReference",
    *,
    batch_size: Quantity = 32,
    optimizer: Annotated[str, Flag("NAME", "sgd or adam.")] = "sgd",
    device_profile: Annotated[StrPath | None, Flag("FILE", "Else ppa-device.json.")] = None,
    measure: Annotated[
        str, Flag("WHICH", "Operators to time if the device is here: new, all or none.")
    ] = "new",
    budget: Annotated[Quantity, Flag("TIME", "The most that timing them takes.")] = "30s",
    ranks: Annotated[Quantity, Flag("N", "Each on a device of its own.", _RANKS)] = 1,
    method: Annotated[str, Flag("NAME", "allreduce or p2p.", _RANKS)] = "allreduce",
    link: Annotated[Quantity, Flag("RATE", "The slowest between them.", _RANKS)] = "100Gbit/s",
    latency: Annotated[Quantity | None, Flag("TIME", "Of that link; else 20us.", _RANKS)] = None,
    ranks_per_node: Annotated[Quantity, Flag("N", "How many a --target feeds.", _RANKS)] = 8,
    predictor: Annotated[
        StrPath | None, Flag("FILE", "Else ppa-resources.json, else the bundled one.", _RESOURCES)
    ] = None,
    loader_cores: Annotated[
        Quantity | None, Flag("N", "What the loader needs; else by the latest profile.", _RESOURCES)
    ] = None,
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Forecast":
    """Predict a model's step time and its use of resources, without training it.

    If the device of the profile is here, the step's distinct operators are timed, and kept in it.
    """
    from ppa.jobs import models
    from ppa.jobs.forecast.forecast import run_forecast
    from ppa.jobs.forecast.measure import MEASURE_CHOICES
    from ppa.jobs.forecast.options import ForecastOptions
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
        measure=flags.parse_choice("--measure", measure, MEASURE_CHOICES),
        budget_s=flags.parse_value("--budget", parse_time, budget),
    )
    with show_progress(quiet) as progress:
        return run_forecast(options, device_profile, predictor, database_path(db), progress)


@flags.declares_flags
def learn(
    *,
    ranks: Annotated[Quantity, Flag("N", "Each with a GPU or a core of its own.")] = 2,
    method: Annotated[str, Flag("NAME", "allreduce or p2p.")] = "allreduce",
    models: Annotated[
        Quantity | None, Flag("N", "How many to run; else 160, or 40 to adapt.")
    ] = None,
    duration: Annotated[Quantity, Flag("TIME", "For which each is sampled.")] = "500ms",
    adapt: Annotated[
        StrPath | None, Flag("FILE", 'A predictor to start from, or "bundled".')
    ] = None,
    out: StrPath = "ppa-resources.json",
    db: StrPath | None = None,
    quiet: bool = False,
) -> "Learnt":
    """Write a predictor of resource use, from generated models that are trained on real ranks.

    `adapt` is a predictor to start from, or "bundled". Models that `db` has are not run again.
    """
    from ppa.jobs.forecast.resources.learn import LearnOptions, run_learning

    options = LearnOptions.of(ranks, method, models, duration, adapt)
    with show_progress(quiet) as progress:
        return run_learning(options, Path(out), database_path(db), progress)
