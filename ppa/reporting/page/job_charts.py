"""A watched job's charts: its phases over its system use, its slowest step, and the breakdown."""

import itertools
from operator import itemgetter

from ppa.jobs.timeline import PHASES
from ppa.jobs.watch.diagnosis import PHASES_SQL, Diagnosis
from ppa.reporting.page import chart
from ppa.reporting.page.bars import ChartBar, bar_figure
from ppa.reporting.page.chart import INK, ORANGE, PINK, Chart, Json
from ppa.results.run import fetch_rows
from ppa.results.schema import Connection
from ppa.tabular import Row
from ppa.units import format_duration

_PHASE_COLOURS = (chart.RED, chart.SKY, chart.BLUE, chart.YELLOW, chart.GREEN, chart.GREY)
_COLOURS = dict(zip(PHASES, _PHASE_COLOURS, strict=True))
_LEGEND = [chart.LegendEntry(phase, colour) for phase, colour in _COLOURS.items()]
_BINS, _MAX_NODES, _MAX_RANKS, _NEIGHBOURS = 300, 8, 16, 4
_PANELS = {"%": ("use, %", 1), "B": ("memory, GB", 1e9), "B/s": ("traffic, MB/s", 1e6)}
_LINES = {"cpu": INK, "busiest_core": INK, "core_io_wait": ORANGE, "gpu": PINK, "memory": INK}
_LINES |= {"gpu_memory": PINK, "disk_read": ORANGE, "disk_write": ORANGE}
_LINES |= {"network_in": INK, "network_out": INK}
_DOTTED = ("busiest_core", "disk_write", "network_out")


class JobCharts:
    """Builds the Plotly charts of a job's HTML report, each with the SQL behind it."""

    def __init__(self, job: Diagnosis, connection: Connection) -> None:
        self._job, self._connection, self._run = job, connection, chart.sql_literal(job.run_id)

    def charts(self) -> list[Chart]:
        nodes = sorted({row["node"] for row in (*self._job.ranks, *self._job.system)})
        over_time = [self._over_time(*it) for it in enumerate(nodes[:_MAX_NODES])]
        return [*over_time, self._breakdown(), self._slowest()]

    def _over_time(self, number: int, node: str) -> Chart:
        job, own = self._job, f"run_id = {self._run} AND node = {chart.sql_literal(node)}"
        step_s = job.pace.step_s if job.pace and not job.traces else 0
        bin_s = max(job.about.elapsed_s / _BINS, job.options["interval_s"], 4 * step_s)
        width = chart.sql_literal(bin_s)
        sql = f"""SELECT 'phase' AS unit, phase AS name, (bin + 0.5) * {width} AS at_s,
    100 * sum(least(ended_s, (bin + 1) * {width}) - greatest(started_s, bin * {width})) / {width}
        / (SELECT count(DISTINCT rank) FROM ranks WHERE {own}) AS value
FROM (
    SELECT *, unnest(generate_series(
        floor(started_s / {width})::BIGINT, floor(ended_s / {width})::BIGINT)) AS bin
    FROM phases WHERE {own}
) GROUP BY phase, bin
UNION ALL
SELECT unit, split_part(metric, '.', 1), avg(at_s - seconds / 2), avg(value)
FROM system_samples WHERE {own} GROUP BY 1, 2, floor(at_s / {width})
ORDER BY 1, 2, 3"""
        rows = fetch_rows(self._connection, sql)
        groups = itertools.groupby(rows, itemgetter("unit", "name"))
        series = {key: list(group) for key, group in groups}
        phases = [it for it in PHASES if ("phase", it) in series]
        data = [_phase_bars(series["phase", it], it, float(width)) for it in phases]
        layout: Json = {
            "height": 560,
            "barmode": "stack",
            "margin": {"l": 10, "r": 104, "t": 10, "b": 10},
            "xaxis": {"title": {"text": "seconds"}, "anchor": "y4", "fixedrange": False}
            | {"range": [0, job.about.elapsed_s]},
            "yaxis": {"title": {"text": "time, %"}, "domain": [0.66, 1], "range": [0, 100]},
            "annotations": [],
        }
        for place, (unit, (title, scale)) in enumerate(_PANELS.items()):
            top, names = 0.62 - 0.22 * place, [it for it in _LINES if (unit, it) in series]
            axis = {"title": {"text": title}, "domain": [top - 0.18, top], "rangemode": "tozero"}
            layout[f"yaxis{place + 2}"] = axis
            data += [_line(series[unit, it], it, scale, f"y{place + 2}") for it in names]
            layout["annotations"].append(_legend(names, top))
        caption = "The share of time in each phase, over system use. Drag to zoom."
        figure = {"data": data, "layout": layout} if rows else None
        return Chart(f"timeline{number}", f"Timeline of {node}", caption, sql, figure, _LEGEND)

    def _breakdown(self) -> Chart:
        groups = []
        for row in self._job.phases[: 2 * _MAX_RANKS]:
            bars, start = [], 0.0
            for phase in PHASES:
                seconds = row[f"{phase}_s"] or 0
                hover = f"{phase}: {format_duration(seconds)}"
                text = format_duration(row["wall_s"]) if phase == PHASES[-1] else ""
                bars.append(ChartBar(seconds, _COLOURS[phase], text, hover, start=start))
                start += seconds
            groups.append((f"{row['mode']}, rank {row['rank']}", bars))
        sql, figure = PHASES_SQL.replace("?", self._run), bar_figure(groups, "time")
        return Chart("breakdown", "A mean step", "Where its time goes.", sql, figure, _LEGEND)

    def _slowest(self) -> Chart:
        sql = f"""WITH own AS (FROM steps WHERE run_id = {self._run}),
slowest AS (FROM own WHERE steady ORDER BY wall_s DESC LIMIT 1),
around AS (
    SELECT min(own.started_s) AS from_s, max(own.started_s + own.wall_s) AS to_s
    FROM own JOIN slowest USING (rank)
    WHERE own.steady AND abs(own.step - slowest.step) <= {_NEIGHBOURS}
)
SELECT rank, step, phase, started_s, ended_s FROM phases, around
WHERE run_id = {self._run} AND ended_s > from_s AND started_s < to_s
QUALIFY dense_rank() OVER (ORDER BY rank != (SELECT rank FROM slowest), rank) <= {_MAX_RANKS}
ORDER BY rank, started_s"""
        rows = fetch_rows(self._connection, sql)
        ranks = sorted({row["rank"] for row in rows})
        layout = {
            "height": 90 + 26 * len(ranks),
            "barmode": "overlay",
            "xaxis": {"title": {"text": "seconds"}, "fixedrange": False},
            "yaxis": {"autorange": "reversed", "showgrid": False}
            | chart.axis_ticks(list(range(len(ranks))), [f"rank {rank}" for rank in ranks]),
        }
        data = [_spans([it for it in rows if it["phase"] == p], p, ranks) for p in PHASES]
        figure = {"data": data, "layout": layout} if rows else None
        caption = "With the steps around it. Drag to zoom."
        return Chart("slowest", "The slowest step", caption, sql, figure, _LEGEND)


def _phase_bars(rows: list[Row], phase: str, width: float) -> Json:
    return {
        "type": "bar",
        "x": [row["at_s"] for row in rows],
        "y": [round(row["value"], 2) for row in rows],
        "width": width,
        "marker": {"color": _COLOURS[phase], "line": {"width": 0}},
        "hovertemplate": f"{phase}: %{{y:.0f}}%<extra></extra>",
    }


def _line(rows: list[Row], name: str, scale: float, axis: str) -> Json:
    dash = "dot" if name in _DOTTED else "solid"
    return {
        "mode": "lines",
        "yaxis": axis,
        "x": [round(row["at_s"], 3) for row in rows],
        "y": [round(row["value"] / scale, 3) for row in rows],
        "line": {"color": _LINES[name], "dash": dash, "width": 1.5},
        "hovertemplate": f"{name}: %{{y:.3~g}}<extra></extra>",
    }


def _legend(names: list[str], top: float) -> Json:
    def entry(name: str) -> str:
        mark = "···" if name in _DOTTED else "━"
        if _LINES[name] != INK:
            mark = f'<span style="color:{_LINES[name]}">{mark}</span>'
        return f"{mark} {name}"

    text = {"text": "<br>".join(map(entry, names)), "align": "left", "font": {"size": 11}}
    corner = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "top"}
    return {"x": 1, "y": top, **text, **corner}


def _spans(rows: list[Row], phase: str, ranks: list[int]) -> Json:
    spans = [(row, row["ended_s"] - row["started_s"]) for row in rows]
    return {
        "type": "bar",
        "orientation": "h",
        "base": [row["started_s"] for row in rows],
        "x": [seconds for _, seconds in spans],
        "y": [ranks.index(row["rank"]) for row in rows],
        "marker": {"color": _COLOURS[phase], "line": {"width": 0}},
        "hovertext": [f"step {it['step']}, {phase}: {format_duration(s)}" for it, s in spans],
    }
