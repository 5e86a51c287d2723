"""A chart, and what all charts share. A figure is JSON as Plotly's JavaScript takes it."""

import html
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppa.advice.candidate import Candidate
from ppa.pipeline.strategy import ORIGINAL
from ppa.results.run import Run

Json = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart, on white and on black.
BLUE, ORANGE, GREEN, PINK = "#0072b2", "#e69f00", "#009e73", "#cc79a7"
SKY, RED, YELLOW, GREY = "#56b4e9", "#d55e00", "#d9c71e", "#999999"
INK, PAPER = "var(--ink)", "var(--paper)"
STAGE_KIND_COLOURS = {"storage": BLUE, "decode": ORANGE, "transform": GREEN, "augment": PINK}
_COLOURS = (BLUE, ORANGE, SKY, GREEN, PINK, RED, YELLOW)
_SYMBOLS = {"circle": "●", "square": "■", "diamond": "◆", "triangle-up": "▲", "triangle-down": "▼"}


class LegendEntry(NamedTuple):
    """An entry of a legend."""

    text: str
    colour: str = INK
    mark: str = "■"


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    sql: str
    figure: Json | None
    """None if the run has nothing to draw."""
    keys: list[LegendEntry] = field(default_factory=list)


class SplitStyle(NamedTuple):
    """How a split is drawn, the same in every chart."""

    name: str
    colour: str
    symbol: str

    @property
    def key(self) -> LegendEntry:
        return LegendEntry(self.name, self.colour, _SYMBOLS[self.symbol])

    def marker(self, predicted: bool) -> Json:
        return {"color": self.colour, "symbol": self.symbol + "-open" * predicted, "size": 10}


class SplitStyles:
    def __init__(self, run: Run) -> None:
        self._order = list(dict.fromkeys((it["split"], it["rewrites"]) for it in run.costs))

    def at(self, split: str, rewrites: str) -> SplitStyle:
        if (split, rewrites) not in self._order:  # a mix
            self._order.append((split, rewrites))
        place = self._order.index((split, rewrites))
        name = (
            "your DataLoader" if split == ORIGINAL else ", ".join(filter(None, (split, rewrites)))
        )
        return SplitStyle(
            name, _COLOURS[place % len(_COLOURS)], list(_SYMBOLS)[place % len(_SYMBOLS)]
        )

    def of(self, candidate: Candidate) -> SplitStyle:
        return self.at(candidate.split, candidate.rewrites)


def escape_label(text: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(text, quote=False)


def sql_literal(value: str | float) -> str:
    """As SQL."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return f"{value:.9g}" if math.isfinite(value) else "NULL"


def error_bars(spans: list[tuple[float, float, float]], colour: str = INK) -> Json:
    """From (value, low, high)."""
    return {
        "array": [high - value for value, _, high in spans],
        "arrayminus": [value - low for value, low, _ in spans],
        "color": colour,
        "thickness": 1.2,
        "width": 3,
    }


def log_axis(title: str, **more: Any) -> Json:
    return {"title": {"text": title}, "type": "log", "dtick": "D2", "tickformat": ",~g", **more}


def axis_ticks(values: list[Any], texts: list[str]) -> Json:
    return {"tickmode": "array", "tickvals": values, "ticktext": list(map(escape_label, texts))}
