"""The report's picture of the pipeline: a card for each stage, with the split marked."""

from dataclasses import dataclass

from ppa.advice.candidate import Candidate
from ppa.pipeline.strategy import PACKED, SOURCE
from ppa.reporting.page.chart import STAGE_KIND_COLOURS, sql_literal
from ppa.results.records import StageRecord
from ppa.results.run import Run
from ppa.units import format_number, format_size


@dataclass(frozen=True)
class StageCard:
    """One stage as the report draws it: its time and output size, and whether it runs offline."""

    stage: StageRecord
    colour: str
    time: str
    size: str
    time_share: float
    size_share: float
    """Both are shares of the largest stage's."""
    offline: bool
    split: str | None
    """What to say after this stage, if its output is stored."""


def stages_sql(run: Run) -> str:
    return (
        "SELECT stage, kind, random, cpu_us, bytes_out, output\n"
        f"FROM stages WHERE run_id = {sql_literal(run.run_id)} ORDER BY ordinal"
    )


def stage_cards(run: Run, best: Candidate | None) -> list[StageCard]:
    stages, stored = run.stages, best.shares if best else {}
    shares = {SOURCE if split == PACKED else split: share for split, share in stored.items()}
    last = max((it.ordinal for it in stages if it.stage in shares), default=-1)
    slowest, largest = max(it.cpu_us for it in stages), max(it.bytes_out for it in stages)

    def mark(share: float | None) -> str | None:
        how = f" as {best.rewrites}" if best and best.rewrites else ""
        return f"store {'this' if share == 1 else f'{share:.0%}'}{how}" if share else None

    return [
        StageCard(
            stage=it,
            colour=STAGE_KIND_COLOURS[it.kind],
            time=f"{format_number(it.cpu_us)} µs",
            size=format_size(it.bytes_out),
            time_share=it.cpu_us / (slowest or 1),
            size_share=it.bytes_out / (largest or 1),
            offline=it.ordinal <= last,
            split=mark(shares.get(it.stage)),
        )
        for it in stages
    ]
