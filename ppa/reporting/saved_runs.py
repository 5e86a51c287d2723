"""Rendering the results of `ppa report`, `ppa export` and `ppa import`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console

from ppa.reporting.console import print_line
from ppa.units import format_count

if TYPE_CHECKING:
    from ppa.reporting.page.report import HtmlReport
    from ppa.results.exchange import RunTransfer


def print_report(out: Console, report: HtmlReport) -> None:
    print_line(out, f"Wrote {report.path}, from {report.about.label}.")


def print_transfer(out: Console, transfer: RunTransfer, verb: str = "Copied") -> None:
    ids = f": {', '.join(transfer.runs)}" if transfer.runs else ""
    print_line(out, f"{verb} {format_count(len(transfer.runs), 'run')} to {transfer.path}{ids}.")
    if transfer.skipped:
        print_line(out, f"There already: {', '.join(transfer.skipped)}.")
