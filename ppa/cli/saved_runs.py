"""The commands that list, report, compare, query and exchange saved runs."""

import sys
from typing import Annotated, Any

import typer

import ppa
from ppa import flags
from ppa.cli import shared
from ppa.cli.shared import DbOption, JsonOption, option, show, switch
from ppa.errors import Error, InputError
from ppa.reporting.saved_runs import print_report

commands = shared.CommandGroup("Look at saved results")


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
    no_pictures: Annotated[bool, switch("--no-pictures", "Show no samples.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
    **query: Any,
) -> None:
    """Draw a profile or a watched job as one HTML page that works offline."""
    report = ppa.report(run, out, no_pictures=no_pictures, db=db, **query)
    data = {"run": report.about.run_id, "path": str(report.path)}
    show(as_json, data, print_report, report)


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
        option("RATIO", "Exit with 1 if loading has fallen below this share of A's rate."),
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what has become slower or faster between two profiles."""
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


@commands.add('ppa sql "SELECT strategy_id, cache, samples_per_s FROM strategies"')
def sql(
    query: Annotated[
        str,
        typer.Argument(metavar="QUERY", help="DuckDB SQL; see docs/reference/sql.md."),
    ],
    format: Annotated[str, option("NAME", "table, csv, json or parquet.")] = "table",
    write: Annotated[bool, switch("--write", "Allow statements other than queries.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Query the saved results with SQL."""
    from ppa.reporting.tables import FORMATS, print_result

    chosen = "json" if as_json else flags.parse_choice("--format", format, FORMATS)
    if chosen == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is binary. Send it to a file: ppa sql ... > result.parquet")
    print_result(ppa.sql(query, write=write, db=db), chosen)
