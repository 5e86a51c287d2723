"""The commands that list, report, compare and exchange saved runs."""

from typing import Annotated, Any

import typer

import ppa
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, option, show
from ppa.errors import Error
from ppa.reporting.console import print_line

commands = shared.CommandGroup("Saved runs")


@commands.add("ppa runs --db results.duckdb")
def runs(db: DbOption = None, as_json: JsonOption = False) -> None:
    """List the saved runs, newest first."""
    from ppa.reporting.tables import print_result

    print_result(ppa.runs(db=db).to_arrow(), "json" if as_json else "table")


@commands.add("ppa report -o report.html", "ppa report --cpus 16 --dataset-size 1300000")
@shared.with_flags_of(ppa.recommend)
def report(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id; else the latest.")
    ] = None,
    out: Annotated[str, shared.out_option("FILE", "The page to write.")] = "report.html",
    no_pictures: Annotated[bool, shared.switch("--no-pictures", "Show no samples.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
    **query: Any,
) -> None:
    """Write a profile and its advice, or a watched job, as one HTML page that works offline."""
    report = ppa.report(run, out, no_pictures=no_pictures, db=db, **query)
    data = {"run": report.about.run_id, "path": str(report.path)}
    show(as_json, data, print_line, f"Wrote {report.path}, from {report.about.label}.")


@commands.add("ppa compare 3f2a 9c41", "ppa compare --fail-below 0.9")
def compare(
    a: Annotated[
        str | None,
        typer.Argument(
            metavar="[A]", help="A run's id; else the same pipeline's profile before B."
        ),
    ] = None,
    b: Annotated[
        str | None, typer.Argument(metavar="[B]", help="A run's id; else the latest profile.")
    ] = None,
    fail_below: Annotated[
        str | None,
        option("RATIO", "Exit with 1 if loading is surely below this share of A's rate."),
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what changed between two runs, and by how much each stage and strategy did."""
    from ppa.reporting.comparison import print_comparison

    comparison = ppa.compare(a, b, fail_below=fail_below, db=db)
    show(as_json, comparison.to_dict(), print_comparison, comparison)
    if not comparison.ok:
        raise typer.Exit(Error.exit_status)


@commands.add("ppa export -o runs-of-node7", "ppa export 3f2a -o trace.json --format chrome")
def export(
    out: Annotated[str, shared.out_option("PATH", "A new folder or file.")],
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs' ids; else all.")
    ] = None,
    format: Annotated[str, option("NAME", "parquet, or chrome for a watched job.")] = "parquet",
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write runs as Parquet files, for `ppa import`, or a watched job as a Chrome trace."""
    shared.show_transfer("Exported", ppa.export(out, runs or (), format=format, db=db), as_json)


@commands.add("ppa import runs-of-node7 --db team.duckdb")
def import_(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Folders from `ppa export`, or results files."),
    ],
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add other machines' runs to the results file."""
    shared.show_transfer("Imported", ppa.import_(*sources, db=db), as_json)
