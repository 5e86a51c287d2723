"""Prints the result of `ppa forecast` in the terminal."""

from rich.console import Console

from ppa.jobs.forecast.forecast import Forecast
from ppa.jobs.forecast.resources.bursts import RESOURCES
from ppa.jobs.forecast.resources.collect import TrainingSetup
from ppa.reporting.console import make_table, print_line
from ppa.reporting.next_steps import format_recommend_command
from ppa.tabular import Row
from ppa.units import format_number, format_rate, format_size

_MOST_OPERATORS = 8
_FORMATS: Row = {"cores": "{:.2f} cores".format, "bytes": format_size, "bytes/s": format_rate}
_VERDICTS = {
    "enough": "which it has even during bursts",
    "between_bursts": "which it has only on average, so it must prefetch between bursts",
    "short": "which it won't get",
}


def _ms(value: float) -> str:
    return f"{format_number(round(value, 3))} ms"


def _cells(name: str, it: Row) -> list[str]:
    return [name, _ms(it["burst_ms"]), _ms(it["idle_ms"]), _FORMATS[it["unit"]](it["amount"])]


def _cores(loader: Row) -> str:
    in_bursts, on_average = loader["cores_free_in_bursts"], loader["cores_free_on_average"]
    who = "The ranks" if loader["same_setting"] else "In that setting, the ranks"
    free = f"{who} leave {in_bursts:.2f} cores in bursts, and {on_average:.2f} on average."
    if verdict := _VERDICTS.get(loader["verdict"]):
        return f"{free} The loader needs {format_number(loader['cores_needed'])}, {verdict}."
    return f"{free} For the loader's need, run `ppa profile` or pass --loader-cores."


def _print_resources(out: Console, it: Row) -> None:
    error = f", off by {it['error']:.0%} on families left out" if it["error"] else ""
    setting, numbers = TrainingSetup(**it["setting"]), ("burst", "idle", "in a burst")
    print_line(out, f"\nA rank's resources in a step, as learnt for {setting}{error}:", "bold")
    rows = [_cells(name, it[name]) for name in RESOURCES]
    out.print(make_table(("resource", *numbers), rows, right=numbers))
    print_line(out, _cores(it["loader"]))
    for warning in it["warnings"]:
        print_line(out, warning, "yellow")


def print_forecast(out: Console, it: Forecast) -> None:
    each = f" on each of {it.ranks} ranks" if it.ranks > 1 else ""
    step = f"{_ms(it.step_ms)} ({format_number(it.low_ms)}–{format_number(it.high_ms)})"
    rate = f"{format_number(it.samples_per_s)} samples a second"
    batch = f"a batch of {it.batch_size}{each}"
    print_line(out, f"{it.model} should take {rate}: {step} for {batch}.", "bold")
    waiting = f", {_ms(it.exposed_comm_ms)} of it for other ranks" if it.ranks > 1 else ""
    idle = _ms(it.idle_ms) + waiting
    print_line(out, f"The device is active for {_ms(it.active_ms)}, and idle for {idle}.")
    print_line(
        out,
        f"Of the active time, {it.measured_share:.0%} is measured and {1 - it.measured_share:.0%} "
        f"predicted: {it.fallback_share:.0%} by fallbacks, and {it.extrapolated_share:.0%} on "
        "shapes larger than any timed.",
    )
    print_line(out, f"{it.timing_note}\n" if it.timing_note else "")
    rows = [
        (row["operator"], row["calls"], _ms(row["ms"]), f"{row['share']:.0%}", row["estimator"])
        for row in it.operators[:_MOST_OPERATORS]
    ]
    numbers = ("calls", "time", "share")
    out.print(make_table(("operator", *numbers, "estimator"), rows, right=numbers))
    _print_resources(out, it.resources)
    print_line(out, f"\nRun {it.run_id}. {' '.join(it.assumptions)}")
    print_line(out, f"Next: {format_recommend_command(it.target, it.db)}")
