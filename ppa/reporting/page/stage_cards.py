"""The report's picture of the pipeline: a card for each stage, with the split marked."""

from dataclasses import dataclass

from ppa.advice.candidate import Candidate
from ppa.pipeline.strategy import PACKED, SOURCE
from ppa.reporting.page.chart import GREY, STAGE_KIND_COLOURS, sql_literal
from ppa.results.records import PictureRecord
from ppa.results.run import Run, fetch_rows
from ppa.results.schema import Connection
from ppa.units import format_number, format_size


@dataclass(frozen=True)
class StageCard:
    """One stage as the report draws it: its time and output size, and whether it runs offline."""

    name: str
    kind: str
    output: str
    pictures: list[PictureRecord]
    """Of a few samples, as they leave it."""
    colour: str
    time: str
    time_share: float
    size: str = ""
    size_share: float = 0.0
    """Both are shares of the largest stage's."""
    offline: bool = False
    split: str | None = None
    """What to say after this stage, if its output is stored."""


def stages_sql(run: Run) -> str:
    return (
        "SELECT stage, kind, random, cpu_us, bytes_out, output\n"
        f"FROM stages WHERE run_id = {sql_literal(run.run_id)} ORDER BY ordinal"
    )


def read_pictures(connection: Connection, run: Run) -> list[PictureRecord]:
    query = "SELECT * EXCLUDE (run_id) FROM _pictures WHERE run_id = ? ORDER BY sample"
    return [PictureRecord(**row) for row in fetch_rows(connection, query, run.run_id)]


def original_shares(run: Run) -> list[tuple[str, str, str, float]]:
    """For each part of the user's own DataLoader: its name, colour, time and share."""
    total = sum(it.cpu_us for it in run.original_stages) or 1
    return [
        (it.stage, _colour(it.kind), f"{format_number(it.cpu_us)} µs", it.cpu_us / total)
        for it in run.original_stages
    ]


def _colour(kind: str) -> str:
    return STAGE_KIND_COLOURS.get(kind, GREY)


def stage_cards(run: Run, best: Candidate | None, pictures: list[PictureRecord]) -> list[StageCard]:
    stages, stored = run.stages, best.shares if best else {}
    shares = {SOURCE if split == PACKED else split: share for split, share in stored.items()}
    last = max((it.ordinal for it in stages if it.stage in shares), default=-1)
    slowest = max([it.cpu_us for it in stages] + [it.cpu_us for it in run.batch_stages]) or 1
    largest = max(it.bytes_out for it in stages)

    def mark(share: float | None) -> str | None:
        how = f" as {best.rewrites}" if best and best.rewrites else ""
        return f"store {'this' if share == 1 else f'{share:.0%}'}{how}" if share else None

    def after(ordinal: int) -> list[PictureRecord]:
        """Words that are the same for every sample only repeat the card's type."""
        own = [it for it in pictures if it.ordinal == ordinal]
        return own if len({it.text for it in own}) > 1 or any(it.jpeg_base64 for it in own) else []

    cards = [
        StageCard(
            name=it.stage,
            kind=f"{it.kind}, random" if it.random else it.kind,
            output=it.output,
            pictures=after(it.ordinal),
            colour=_colour(it.kind),
            time=f"{format_number(it.cpu_us)} µs",
            size=format_size(it.bytes_out),
            time_share=it.cpu_us / slowest,
            size_share=it.bytes_out / (largest or 1),
            offline=it.ordinal <= last,
            split=mark(shares.get(it.stage)),
        )
        for it in stages
    ]
    return cards + [
        StageCard(
            name=it.stage,
            kind=it.kind,
            output="on whole batches",
            pictures=[],
            colour=_colour(it.kind),
            time=f"{format_number(it.cpu_us)} µs",
            time_share=it.cpu_us / slowest,
        )
        for it in run.batch_stages
    ]
