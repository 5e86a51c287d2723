"""The report's charts of the strategies that were weighed, on the machine that advice is for."""

import math
from dataclasses import dataclass

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate, first_per_split
from ppa.reporting.labels import candidate_label, format_interval, format_throughput
from ppa.reporting.page import chart
from ppa.reporting.page.bars import ChartBar, bar_figure
from ppa.reporting.page.chart import Chart, Json, LegendEntry, SplitStyles, escape_label
from ppa.units import format_number, format_size, format_time

_CANDIDATES = """\
-- `ppa recommend` adds intervals, build times, mixes, partial caching and block shuffling.
WITH predicted AS (
    SELECT 'warm' AS cache, * FROM predict({run}, {cpus}, NULL, cold := false)
    UNION ALL SELECT 'cold', * FROM predict({run}, {cpus}, {source})
        WHERE split IN ('none', 'original')
    UNION ALL SELECT 'cold', * FROM predict({run}, {cpus}, {store})
        WHERE split NOT IN ('none', 'original')
), timed AS (
    SELECT split, rewrites, codec, executor, cache, samples_per_s AS measured FROM strategies
    WHERE run_id = {run} AND workers = {cpus} AND shuffle = 'full'{warm_only}
), candidates AS (
    SELECT split, rewrites, codec, executor, cache, predicted.eligible,
        coalesce(measured, samples_per_s) AS samples_per_s,
        if(measured IS NULL, 'predicted', 'measured') AS basis,
        if(split IN ('none', 'original'), 0, {samples} * bytes_per_sample) AS bytes_total
    FROM predicted JOIN splits USING (split, rewrites, codec)
    LEFT JOIN timed USING (split, rewrites, codec, executor, cache)
    WHERE run_id = {run} AND cache = if({samples} * bytes_per_sample <= {ram}, 'warm', 'cold')
)
"""
_SPLITS = "FROM candidates ORDER BY samples_per_s DESC"
_FRONT = """\
SELECT *, samples_per_s >= max(samples_per_s) OVER (ORDER BY bytes_total) AS on_front
FROM candidates WHERE eligible ORDER BY bytes_total"""
_EPOCHS = """\
SELECT split, rewrites, codec, {samples} / samples_per_s AS epoch_s, basis
FROM candidates WHERE eligible ORDER BY epoch_s"""

_POINTS = 60
_TIME_TICKS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 36_000, 259_200, 2_592_000, 25_920_000)


def _rate(candidate: Candidate) -> str:
    return format_throughput(candidate.samples_per_s, candidate.basis == "predicted")


def _hover(it: Candidate) -> str:
    interval = format_interval(it.low, it.high)
    return f"{candidate_label(it)}: {_rate(it)} samples/s ({interval}), {it.cache}"


def pareto_front(candidates: list[Candidate]) -> list[Candidate]:
    """The candidates that are faster than every other of at most their size."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda it: (it.bytes_total, -it.samples_per_s)):
        if not front or candidate.samples_per_s > front[-1].samples_per_s:
            front.append(candidate)
    return front


@dataclass(frozen=True)
class CandidateCharts:
    """Builds the report's charts of candidates: speed and size, Pareto front, total time."""

    advice: Advice
    styles: SplitStyles

    def _sql(self, ending: str) -> str:
        setting = self.advice.setting
        store, source = (
            f"{chart.sql_literal(disk.bytes_per_s)}, iops := {chart.sql_literal(disk.iops)}"
            for disk in (setting.store, setting.source)
        )
        return (_CANDIDATES + ending).format(
            run=chart.sql_literal(self.advice.run.run_id),
            cpus=setting.cpus,
            store=store,
            source=source,
            samples=chart.sql_literal(setting.samples),
            ram=chart.sql_literal(setting.ram_bytes),
            warm_only="" if setting.as_profiled else " AND cache = 'warm'",
        )

    @property
    def _eligible(self) -> list[Candidate]:
        return [candidate for candidate in self.advice.candidates if candidate.eligible]

    def splits(self, rows: list[Candidate]) -> Chart:
        groups = []
        for it in rows:
            picked = it is self.advice.best
            colour = chart.GREEN if picked else chart.BLUE if it.eligible else chart.GREY
            note = " ★ recommended" if picked else "" if it.eligible else " (not eligible)"
            size = format_size(it.bytes_total) if it.bytes_total else "nothing"
            hover, predicted = it.reason or _hover(it), it.basis == "predicted"
            bars = [
                ChartBar(it.samples_per_s, colour, _rate(it), hover, predicted, (it.low, it.high)),
                ChartBar(it.bytes_total, chart.GREY, size, panel=1),
            ]
            groups.append((candidate_label(it) + note, bars))
        return Chart(
            "splits",
            "Speed and storage at each split",
            "Solid bars are measured, and hatched ones (~) are predicted. Whiskers are 90% "
            "intervals.",
            self._sql(_SPLITS),
            bar_figure(groups, "samples a second", "stored"),
        )

    def front(self) -> Chart:
        front, best = pareto_front(self._eligible), self.advice.best
        steps = {"shape": "hv", "color": chart.GREY, "width": 1.5}
        data = [_scatter(front) | {"mode": "lines", "line": steps, "hoverinfo": "skip"}]
        for it in self._eligible:
            style = self.styles.of(it)
            marks = {
                "marker": style.marker(it.basis == "predicted"),
                "error_y": chart.error_bars([(it.samples_per_s, it.low, it.high)], style.colour),
                "hovertext": escape_label(f"{_hover(it)}, {format_size(it.bytes_total)}"),
            }
            data.append(_scatter([it]) | marks)
        ring = {"symbol": "circle-open", "size": 24, "color": chart.INK}
        data.append(_scatter([best]) | {"marker": ring, "hoverinfo": "skip"})
        keys = dict.fromkeys(self.styles.of(it).legend for it in self._eligible)
        sizes = {"title": {"text": "stored"}, "tickformat": "~s", "ticksuffix": "B"}
        axes = {"xaxis": sizes, "yaxis": chart.log_axis("samples a second")}
        return Chart(
            "front",
            "The storage–throughput front",
            "The line is the most speed that each amount of storage buys. Each split has a mark "
            "for each codec: filled if measured, and open if predicted.",
            self._sql(_FRONT),
            {"data": data, "layout": axes},
            [*keys, LegendEntry("recommended", chart.INK, "◯")],
        )

    def _total_s(self, candidate: Candidate, epochs: float) -> float:
        return candidate.build_s + epochs * self.advice.setting.samples / candidate.samples_per_s

    def epochs(self) -> Chart:
        advice = self.advice
        shown = first_per_split([advice.best, *self._eligible])
        even = advice.best.break_even_epochs or 1
        first, last = min(even / 3, 1), max(3 * even, advice.question.epochs)
        counts = [first * (last / first) ** (step / _POINTS) for step in range(_POINTS + 1)]
        data, keys = list[Json](), list[LegendEntry]()
        for it in shown:
            style, label, pays = self.styles.of(it), candidate_label(it), it.break_even_epochs
            times = [self._total_s(it, count) for count in counts]
            hover = [
                escape_label(f"{label}: {format_time(time)} for {format_number(count)} epochs")
                for count, time in zip(counts, times, strict=True)
            ]
            dash = "dash" if it.basis == "predicted" else "solid"
            line = {"color": style.colour, "dash": dash, "width": 4 if it is advice.best else 2}
            curve = {"mode": "lines", "x": counts, "y": times}
            data.append(curve | {"line": line, "hovertext": hover})
            text = f"{label}: breaks even at {pays:.2g} epochs" if pays else label
            keys.append(style.legend._replace(text=text))
            if pays and first <= pays <= last:
                outline = {"color": chart.PAPER, "width": 1}
                marker = style.marker(False) | {"size": 12, "line": outline}
                point = {"x": [pays], "y": [self._total_s(it, pays)], "mode": "markers"}
                data.append(point | {"marker": marker, "hovertext": escape_label(text)})
        decades = [10.0**n for n in range(math.floor(math.log10(first)), 12)]
        axes = {
            "xaxis": chart.log_axis("epochs", decades, format_number),
            "yaxis": chart.log_axis("total time", _TIME_TICKS, format_time),
        }
        return Chart(
            "epochs",
            "Total time against epochs",
            "Building the store, and then loading every epoch. A mark shows where a store has "
            "saved its build time. Build times are predicted, as are the rates of dashed lines.",
            self._sql(_EPOCHS),
            {"data": data, "layout": axes},
            keys,
        )


def _scatter(candidates: list[Candidate]) -> Json:
    sizes, rates = [it.bytes_total for it in candidates], [it.samples_per_s for it in candidates]
    return {"mode": "markers", "x": sizes, "y": rates}
