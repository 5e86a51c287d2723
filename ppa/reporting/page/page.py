"""Putting the page together, and writing it."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ppa.advice.advice import Advice, lack_of_trials
from ppa.advice.differences import facts
from ppa.errors import Error, InputError, reason_for
from ppa.reporting.comparison import spelt
from ppa.reporting.job import summarise_job
from ppa.reporting.page.chart import Chart, Looks
from ppa.reporting.page.choices import Choices
from ppa.reporting.page.strip import cards_of, strip_sql
from ppa.reporting.page.timeline import Timeline
from ppa.reporting.page.timings import Timings
from ppa.reporting.page.winners import winners_of, winners_sql
from ppa.reporting.summary import summarise
from ppa.results import database
from ppa.results.records import JobRecord
from ppa.results.run import Run
from ppa.shards.durable import aside
from ppa.training.diagnosis import Diagnosis

_SIGNATURE = b'<meta name="generator" content="ppa">'
_ASSETS = resources.files(__package__) / "assets"
_SCRIPTS = (resources.files("plotly") / "package_data" / "plotly.min.js", _ASSETS / "charts.js")


@dataclass(frozen=True)
class Report:
    path: Path
    about: JobRecord
    advice: Advice | None
    """None for a watched job, and for a profile with no trial of ppa's loader."""


def _page(
    template: str, charts: Sequence[Chart], scripts: Sequence[str] = (), **values: Any
) -> str:
    files = (*_SCRIPTS, *(_ASSETS / name for name in scripts))
    script = ";\n".join(file.read_text("utf-8") for file in files)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (_ASSETS / name).read_text("utf-8")),
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    environment.filters["spelt"] = spelt
    return environment.get_template(template).render(
        charts=charts,
        figures={chart.name: chart.figure for chart in charts if chart.figure},
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def _of_advice(advice: Advice) -> str:
    run, summary, looks = advice.run, summarise(advice), Looks(advice.run)
    choices = Choices(advice, looks)
    with database.reading(run.db) as connection:
        timings = Timings(run, looks, connection).charts()
    return _page(
        "profile.html",
        [choices.splits(summary.rows), *timings, choices.front(), choices.epochs()],
        ["winners.js"],
        advice=advice,
        summary=summary,
        findings=advice.findings,
        cards=cards_of(run, advice.best),
        winners=winners_of(advice, looks),
        winners_sql=winners_sql(advice),
        **_measured(run),
    )


def _without_advice(run: Run) -> str:
    with database.reading(run.db) as connection:
        timings = Timings(run, Looks(run), connection).charts()
    return _page(
        "profile.html",
        timings,
        advice=None,
        lack=lack_of_trials(run),
        findings=run.findings,
        cards=cards_of(run, None),
        **_measured(run),
    )


def _measured(run: Run) -> dict[str, Any]:
    return {"run": run, "about": run.about, "strip_sql": strip_sql(run), "facts": facts(run)}


def _of(subject: Advice | Run | Diagnosis) -> str:
    if isinstance(subject, Advice):
        return _of_advice(subject)
    return _without_advice(subject) if isinstance(subject, Run) else _of_job(subject)


def _of_job(job: Diagnosis) -> str:
    with database.reading(job.db) as connection:
        charts = Timeline(job, connection).charts()
    return _page("job.html", charts, job=job, about=job.about, summary=summarise_job(job))


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(512)
    return not start or _SIGNATURE in start


def write_report(subject: Advice | Run | Diagnosis, out: Path) -> Report:
    path = out.expanduser().resolve()
    try:
        if not _is_replaceable(path):
            raise InputError(f"{out} is not a ppa report, so it stays. Name another with --out.")
        with aside(path) as partial:
            page = _of(subject)
            partial.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise Error(f"{out} can't be written: {reason_for(error)}. Name another --out.") from None
    if isinstance(subject, Advice):
        return Report(out, subject.run.about, subject)
    return Report(out, subject.about, None)
