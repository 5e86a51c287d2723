"""`ppa report`: rendering the HTML page from its templates, and writing it."""

import base64
import hashlib
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ppa.advice.advice import Advice, why_no_advice
from ppa.advice.run_config import run_config
from ppa.errors import Error, InputError, os_error_text
from ppa.jobs.watch.diagnosis import Diagnosis
from ppa.printable import Printable
from ppa.reporting.comparison import format_config_value
from ppa.reporting.job import summarise_job
from ppa.reporting.page.candidate_charts import CandidateCharts
from ppa.reporting.page.chart import Chart, Json, SplitStyles
from ppa.reporting.page.job_charts import JobCharts
from ppa.reporting.page.profile_charts import ProfileCharts
from ppa.reporting.page.stage_cards import original_shares, read_pictures, stage_cards, stages_sql
from ppa.reporting.page.winners import winner_map_data, winners_sql
from ppa.reporting.summary import summarize_advice
from ppa.results import database
from ppa.results.records import LINE_RULES, BaseRunRecord
from ppa.results.run import Run
from ppa.storage.durable import atomic_output
from ppa.wording import translate

_SIGNATURE = b'<meta name="generator" content="ppa">'
_ASSETS = resources.files(__package__) / "assets"
_SCRIPTS = (resources.files("plotly") / "package_data" / "plotly.min.js", _ASSETS / "charts.js")


@dataclass(frozen=True)
class HtmlReport(Printable):
    """The result of `ppa report`: the page's path, and the run and advice that it shows."""

    path: Path
    about: BaseRunRecord
    advice: Advice | None
    """None for a watched job, and for a profile with no trial of ppa's loader."""


def _words(name: str) -> list[str]:
    """The parts of a name such as `random_crop` or `RandomCrop`, between which it may wrap."""
    return re.split(r"(?<=_)|(?<=[a-z0-9])(?=[A-Z])", name)


def _render(template: str, charts: list[Chart], *scripts: str, **values: Any) -> str:
    files = (*_SCRIPTS, *(_ASSETS / name for name in scripts))
    script = ";\n".join(file.read_text("utf-8") for file in files)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (_ASSETS / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: translate(value) if type(value) is str else value,
    )
    environment.filters["words"] = _words
    environment.filters["config_value"] = format_config_value
    return environment.get_template(template).render(
        charts=charts,
        figures={chart.name: chart.figure for chart in charts if chart.figure},
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def _profile_page(run: Run, advice: Advice | None, with_pictures: bool) -> str:
    styles = SplitStyles(run)
    with database.open_for_reading(run.db) as connection:
        charts = ProfileCharts(run, styles, connection).charts()
        pictures = read_pictures(connection, run) if with_pictures else []
    values: Json = {"run": run, "about": run.about, "config": run_config(run), "advice": advice}
    findings = [it for it in (advice or run).findings if it.rule not in LINE_RULES]
    values |= {"findings": findings, "stages_sql": stages_sql(run)}
    values["cards"] = stage_cards(run, advice.best if advice else None, pictures)
    values |= {"has_pictures": bool(pictures), "lacks_pictures": with_pictures and not pictures}
    values["original"] = original_shares(run)
    if not advice:
        return _render("profile.html", charts, why_no_advice=why_no_advice(run), **values)
    summary, candidates = summarize_advice(advice), CandidateCharts(advice, styles)
    charts = [candidates.splits(summary.rows), *charts, candidates.front(), candidates.epochs()]
    values |= {"winners": winner_map_data(advice, styles), "winners_sql": winners_sql(advice)}
    return _render("profile.html", charts, "winners.js", summary=summary, **values)


def _job_page(job: Diagnosis) -> str:
    with database.open_for_reading(job.db) as connection:
        charts = JobCharts(job, connection).charts()
    return _render("job.html", charts, job=job, about=job.about, summary=summarise_job(job))


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(512)
    return not start or _SIGNATURE in start


def write_report(
    subject: Advice | Run | Diagnosis, out: Path, with_pictures: bool = True
) -> HtmlReport:
    """Write the page to `out`, where it replaces only an empty file or an earlier report."""
    advice, run = (subject, subject.run) if isinstance(subject, Advice) else (None, subject)
    path = out.expanduser().resolve()
    try:
        if not _is_replaceable(path):
            raise InputError(f"{out} is not a ppa report, so it stays. Name another with --out.")
        with atomic_output(path) as partial:
            page = (
                _job_page(run)
                if isinstance(run, Diagnosis)
                else _profile_page(run, advice, with_pictures)
            )
            partial.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        reason = os_error_text(error)
        raise Error(f"{out} can't be written: {reason}. Name another --out.") from None
    return HtmlReport(out, run.about, advice)
