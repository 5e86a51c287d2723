"""What the HTML report's Plotly charts share: the `Chart` type, colours, legends and axes."""

import html
import math
from collections.abc import Callable, Sequence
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
    """One line of a chart's legend: a coloured mark and its text."""

    text: str
    colour: str = INK
    mark: str = "■"


@dataclass(frozen=True)
class Chart:
    """One chart of the HTML report: its Plotly figure, its captions and the SQL behind it."""

    name: str
    title: str
    caption: str
    sql: str
    figure: Json | None
    """None if the run has nothing to draw."""
    keys: list[LegendEntry] = field(default_factory=list)


class SplitStyle(NamedTuple):
    """The name, colour and marker with which a split is drawn in every chart."""

    name: str
    colour: str
    symbol: str

    @property
    def legend(self) -> LegendEntry:
        return LegendEntry(self.name, self.colour, _SYMBOLS[self.symbol])

    def marker(self, predicted: bool) -> Json:
        symbol = f"{self.symbol}-open" if predicted else self.symbol
        return {"color": self.colour, "symbol": symbol, "size": 10}


class SplitStyles:
    """Gives each split of a run its own `SplitStyle`."""

    def __init__(self, run: Run) -> None:
        self._order = list(dict.fromkeys((it["split"], it["rewrites"]) for it in run.costs))

    def at(self, split: str, rewrites: str) -> SplitStyle:
        if (split, rewrites) not in self._order:  # a mix
            self._order.append((split, rewrites))
        place = self._order.index((split, rewrites))
        name = f"{split}, {rewrites}" if rewrites else split
        colour, symbol = _COLOURS[place % len(_COLOURS)], list(_SYMBOLS)[place % len(_SYMBOLS)]
        return SplitStyle("your DataLoader" if split == ORIGINAL else name, colour, symbol)

    def of(self, candidate: Candidate) -> SplitStyle:
        return self.at(candidate.split, candidate.rewrites)


def escape_label(text: str) -> str:
    """Escape text for a label, in which Plotly would read HTML tags."""
    return html.escape(text, quote=False)


def sql_literal(value: str | float) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return f"{value:.9g}" if math.isfinite(value) else "NULL"


def error_bars(spans: list[tuple[float, float, float]], colour: str = INK) -> Json:
    """Plotly's error bars, from (value, low, high) for each point."""
    return {
        "array": [high - value for value, _, high in spans],
        "arrayminus": [value - low for value, low, _ in spans],
        "color": colour,
        "thickness": 1.2,
        "width": 3,
    }


def log_axis(title: str, ticks: Sequence[float] = (), text: Callable[[float], str] = str) -> Json:
    axis = {"title": {"text": title}, "type": "log", "dtick": "D2", "tickformat": ",~g"}
    return axis | axis_ticks(list(ticks), list(map(text, ticks))) if ticks else axis


def axis_ticks(values: list[Any], texts: list[str]) -> Json:
    return {"tickmode": "array", "tickvals": values, "ticktext": list(map(escape_label, texts))}
