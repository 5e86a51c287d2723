"""Printing the results of `ppa calibrate` and `ppa learn` in the terminal."""

from pathlib import Path

from rich.console import Console

from ppa.jobs.forecast.kernels import device_profile
from ppa.jobs.forecast.kernels.calibrate import Calibration
from ppa.jobs.forecast.resources import predictor
from ppa.jobs.forecast.resources.bursts import RESOURCES
from ppa.jobs.forecast.resources.learn import Learnt
from ppa.reporting.console import make_table, print_line
from ppa.tabular import Row
from ppa.units import format_count
from ppa.wording import spell_command

_MOST_OPERATORS = 16


def _print_next_step(out: Console, flag: str, path: Path, default: str) -> None:
    named = [] if path == Path(default) else [flag, str(path)]
    print_line(out, f"Next: {spell_command('ppa', 'forecast', 'resnet50', *named)}")


def _cells(row: Row) -> list[str]:
    error = "-" if row["error"] is None else f"{row['error']:.0%}"
    return [row["operator"], row["estimator"], f"{row['timings']:,}", error]


def print_calibration(out: Console, it: Calibration) -> None:
    rows = it.operators
    shapes = format_count(sum(row["timings"] for row in rows), "shape")
    origin = f"{shapes} of {format_count(len(rows), 'operator')}"
    print_line(out, f"{it.path} describes {it.profile.name}, from {origin}.", "bold")
    learned = [row for row in rows if row["estimator"] != "roofline"]
    shown = learned if learned and len(rows) > _MOST_OPERATORS else rows
    numbers = ("shapes", "error")
    out.print(make_table(("operator", "estimator", *numbers), map(_cells, shown), right=numbers))
    rest = f" {len(rows) - len(shown)} more have a roofline." if len(shown) < len(rows) else ""
    print_line(out, f"Run {it.run_id}. An error is the mean on shapes that were left out.{rest}")
    _print_next_step(out, "--device-profile", it.path, device_profile.DEFAULT_PROFILE_FILE)


def print_learnt(out: Console, it: Learnt) -> None:
    model = it.predictor
    headline = f"{it.path} predicts resources for {model.setting}, by a {model.learner}."
    print_line(out, headline, "bold")
    numbers = ("all", *RESOURCES)
    rows = [(row["predictor"], *(f"{row[name]:.0%}" for name in numbers)) for row in it.errors]
    out.print(make_table(("predictor", *numbers), rows, right=numbers))
    origin = f"{format_count(model.models, 'model')}, of which {it.collected} ran now"
    note = "Errors are means, on each family in turn left out."
    print_line(out, f"Run {it.run_id}, from {origin}. {note}")
    _print_next_step(out, "--predictor", it.path, predictor.DEFAULT_PREDICTOR_FILE)
