"""The terminal's view of a pipeline, of its source, and of `ppa check`."""

from rich.console import Console

from ppa.engine.check import Check
from ppa.pipeline.definitions import is_built_in
from ppa.pipeline.pipeline import Pipeline
from ppa.reporting.console import make_table, print_line
from ppa.sources.listing import SourceListing
from ppa.units import format_count, format_number, format_size


def describe_source(samples: int, classes: int) -> str:
    labelled = f" in {classes:,} class{'' if classes == 1 else 'es'}" if classes else ""
    return format_count(samples, "sample") + labelled


def print_listing(out: Console, listing: SourceListing) -> None:
    found = describe_source(len(listing), len(listing.catalog.classes))
    print_line(out, f"{listing.root} has {found}.")
    for note in listing.notes:
        print_line(out, f"! {note}", "yellow")


def print_pipeline(out: Console, pipeline: Pipeline) -> None:
    place = f" at {pipeline.source.path}" if pipeline.source.path else ""
    print_line(out, f"Pipeline {pipeline.name}, on a {pipeline.source.key} source{place}:")
    for stage in (*pipeline.stages, *pipeline.batch_stages):
        # The options of a stage of the user's own hold its code, which reads badly.
        options = stage.op.options("name") if is_built_in(type(stage.op)) else {}
        shown = ", ".join(f"{key}={value}" for key, value in options.items() if key != "call")
        print_line(out, f"  {stage.name}({shown})" if shown else f"  {stage.name}")


def _changed_fields(before: str, after: str) -> str:
    """A stage's output. Of a sample with several fields, only those whose dtype or shape is new."""
    fields = after.split(", ")
    changed = [field for field in fields if len(fields) == 1 or field not in before.split(", ")]
    return ", ".join(changed) or "as before"


def print_check(out: Console, check: Check) -> None:
    works = f"failed on {len(check.failures)} of" if check.failures else "works on"
    found = describe_source(check.source_samples, len(check.classes))
    headline = f"{check.name} {works} the {check.sampled} tried of its {found}."
    print_line(out, headline, "bold red" if check.failures else "bold green")
    headers, rows = ["stage", "kind", "output", "size", "µs", "can be stored"], []
    for it, before in zip(check.stages, ["", *(it.output for it in check.stages)], strict=False):
        figures = format_size(it.bytes_out), format_number(it.cpu_us)
        output = _changed_fields(before, it.output)
        rows.append((it.stage, it.kind, output, *figures, "yes" if it.eligible else "no"))
    out.print("", make_table(headers, rows, right=["size", "µs"]), "")
    if check.outputs_per_sample != 1:
        each = f"Each source sample gives {format_number(check.outputs_per_sample)} output samples."
        print_line(out, f"{each} The figures are for one of those.")
    for passed in dict.fromkeys(swap.ahead_of for swap in check.reordered):
        ahead = " and ".join(swap.stage for swap in check.reordered if swap.ahead_of == passed)
        print_line(out, f"{passed} runs after {ahead}, which gives the same bits for less work.")
    if check.plan:
        steps = [(", ".join(line.stages), line.runs, line.why) for line in check.plan]
        print_line(out, "The plan, when loading from the source:")
        out.print("", make_table(["stages", "run", "why"], steps), "")
    for line in (*check.notes, *check.failures):
        print_line(out, f"! {line}", "yellow")
