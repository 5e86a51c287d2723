"""Charts of horizontal bars in groups. Labels stand above the bars, so long names fit a phone."""

from dataclasses import dataclass

from ppa.reporting.page.chart import PAPER, Json, axis_ticks, error_bars, escape_label

_LABEL_PX, _LINE_PX, _GAP_PX, _AXIS_PX, _NAMES_PX = 21, 17, 9, 44, 62
_ROOM_FOR_TEXT = 1.45
_HATCHING = {
    "shape": "/",
    "fillmode": "overlay",
    "fgcolor": PAPER,
    "fgopacity": 1,
    "size": 6,
    "solidity": 0.45,
}


@dataclass(frozen=True)
class ChartBar:
    """One horizontal bar, or one segment of a stacked bar, with its label and error bar."""

    value: float
    colour: str
    text: str = ""
    """Shown at its end."""
    hover: str = ""
    predicted: bool = False
    interval: tuple[float, float] | None = None
    line: str = ""
    """Names its line within the group."""
    panel: int = 0
    start: float = 0.0

    @property
    def end(self) -> float:
        return self.start + max(self.value, self.interval[1] if self.interval else 0)


def bar_figure(groups: list[tuple[str, list[ChartBar]]], *panels: str) -> Json | None:
    """A Plotly figure of labelled groups of bars. `panels` are the titles of one or two axes."""
    if not groups:
        return None
    placed, labels, names, y = list[tuple[float, ChartBar]](), list[Json](), dict[float, str](), 0.0
    left = _NAMES_PX if any(bar.line for _, bars in groups for bar in bars) else 4
    for label, bars in groups:
        place = {"xref": "paper", "x": 0, "xanchor": "left", "xshift": -left, "yanchor": "top"}
        labels.append({"text": escape_label(label), "y": y, **place})
        y += _LABEL_PX
        for line in dict.fromkeys(bar.line for bar in bars):
            names[y + _LINE_PX / 2] = line
            placed += [(y + _LINE_PX / 2, bar) for bar in bars if bar.line == line]
            y += _LINE_PX
        y += _GAP_PX

    layout: Json = {
        "height": y + _AXIS_PX,
        "margin": {"l": left, "r": 30 if len(panels) > 1 else 8, "t": 0, "b": _AXIS_PX},
        "barmode": "overlay",
        "annotations": labels,
        "yaxis": {"range": [y, 0], "showgrid": False, "ticklabelstandoff": 4}
        | axis_ticks(list(names), list(names.values())),
    }
    data: list[Json] = []
    domains = [[0, 0.54], [0.59, 1]] if len(panels) > 1 else [[0, 1]]
    for number, (title, domain) in enumerate(zip(panels, domains, strict=True)):
        own = [(y, bar) for y, bar in placed if bar.panel == number]
        room = _ROOM_FOR_TEXT if len(panels) > 1 else _ROOM_FOR_TEXT**0.5
        suffix = str(number + 1) if number else ""
        data += _traces(own, f"x{suffix}")
        layout[f"xaxis{suffix}"] = {
            "title": {"text": title},
            "domain": domain,
            "range": [0, room * max((bar.end for _, bar in own), default=0) or 1],
            "showgrid": False,
            "showline": True,
            "showticklabels": False,  # each bar has its own figure
        }
    return {"data": data, "layout": layout}


def _trace(y: float, bar: ChartBar, axis: str) -> Json:
    return {
        "type": "bar",
        "orientation": "h",
        "xaxis": axis,
        "x": [bar.value],
        "base": bar.start,
        "y": [y],
        "width": _LINE_PX - 3,
        "marker": {"color": bar.colour} | ({"pattern": _HATCHING} if bar.predicted else {}),
        "hovertext": escape_label(bar.hover or bar.text),
    }


def _traces(placed: list[tuple[float, ChartBar]], axis: str) -> list[Json]:
    ys, bars = [y for y, _ in placed], [bar for _, bar in placed]
    unsure = [(y, (bar.value, *bar.interval)) for y, bar in placed if bar.interval]
    return [
        *(_trace(y, bar, axis) for y, bar in placed),
        {
            "mode": "markers",
            "xaxis": axis,
            "x": [span[0] for _, span in unsure],
            "y": [y for y, _ in unsure],
            "marker": {"opacity": 0},
            "error_x": error_bars([span for _, span in unsure]),
            "hoverinfo": "skip",
        },
        {
            "mode": "text",
            "xaxis": axis,
            "x": [bar.end for bar in bars],
            "y": ys,
            "text": [bar.text and f" {escape_label(bar.text)}" for bar in bars],
            "textposition": "middle right",
            "cliponaxis": False,
            "hoverinfo": "skip",
        },
    ]
