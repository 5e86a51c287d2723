"""Charts of the advice's candidates, for the machine and dataset that it was asked about."""

import math
from dataclasses import dataclass

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate, first_per_split
from ppa.reporting.page.bars import ChartBar, bar_figure
from ppa.reporting.page.chart import (
    BLUE,
    GREEN,
    GREY,
    INK,
    PAPER,
    Chart,
    Json,
    LegendEntry,
    SplitStyles,
    axis_ticks,
    error_bars,
    escape_label,
    log_axis,
    sql_literal,
)
from ppa.reporting.page.profile_charts import format_throughput
from ppa.reporting.summary import candidate_label, format_interval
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
    return f"{candidate_label(it)}: {_rate(it)} samples/s ({format_interval(it.low, it.high)}), {it.cache}"


def pareto_front(candidates: list[Candidate]) -> list[Candidate]:
    """Those that nothing as small beats."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda it: (it.bytes_total, -it.samples_per_s)):
        if not front or candidate.samples_per_s > front[-1].samples_per_s:
            front.append(candidate)
    return front


@dataclass(frozen=True)
class CandidateCharts:
    advice: Advice
    looks: SplitStyles

    def _sql(self, ending: str) -> str:
        setting = self.advice.setting
        store, source = (
            f"{sql_literal(disk.bytes_per_s)}, iops := {sql_literal(disk.iops)}"
            for disk in (setting.store, setting.source)
        )
        return (_CANDIDATES + ending).format(
            run=sql_literal(self.advice.run.run_id),
            cpus=setting.cpus,
            store=store,
            source=source,
            samples=sql_literal(setting.samples),
            ram=sql_literal(setting.ram_bytes),
            warm_only="" if setting.as_profiled else " AND cache = 'warm'",
        )

    @property
    def _eligible(self) -> list[Candidate]:
        return [candidate for candidate in self.advice.candidates if candidate.eligible]

    def splits(self, rows: list[Candidate]) -> Chart:
        groups = []
        for it in rows:
            picked = it is self.advice.best
            colour = GREEN if picked else BLUE if it.eligible else GREY
            note = " ★ recommended" if picked else "" if it.eligible else " (not eligible)"
            size = format_size(it.bytes_total) if it.bytes_total else "nothing"
            hover, predicted = it.reason or _hover(it), it.basis == "predicted"
            bars = [
                ChartBar(it.samples_per_s, colour, _rate(it), hover, predicted, (it.low, it.high)),
                ChartBar(it.bytes_total, GREY, size, panel=1),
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
        steps = {"shape": "hv", "color": GREY, "width": 1.5}
        data = [_scatter(front) | {"mode": "lines", "line": steps, "hoverinfo": "skip"}]
        for it in self._eligible:
            look = self.looks.of(it)
            marks = {
                "marker": look.marker(it.basis == "predicted"),
                "error_y": error_bars([(it.samples_per_s, it.low, it.high)], look.colour),
                "hovertext": escape_label(f"{_hover(it)}, {format_size(it.bytes_total)}"),
            }
            data.append(_scatter([it]) | marks)
        ring = {"symbol": "circle-open", "size": 24, "color": INK}
        data.append(_scatter([best]) | {"marker": ring, "hoverinfo": "skip"})
        keys = dict.fromkeys(self.looks.of(it).key for it in self._eligible)
        sizes = {"title": {"text": "stored"}, "tickformat": "~s", "ticksuffix": "B"}
        return Chart(
            "front",
            "The storage–throughput front",
            "The line is the most speed that each amount of storage buys. Each split has a mark "
            "for each codec: filled if measured, and open if predicted.",
            self._sql(_FRONT),
            {"data": data, "layout": {"xaxis": sizes, "yaxis": log_axis("samples a second")}},
            [*keys, LegendEntry("recommended", INK, "◯")],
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
            look, times = self.looks.of(it), [self._total_s(it, count) for count in counts]
            dash, width = (
                "dash" if it.basis == "predicted" else "solid",
                2 + 2 * (it is advice.best),
            )
            texts = (
                escape_label(
                    f"{candidate_label(it)}: {format_time(time)} for {format_number(count)} epochs"
                )
                for count, time in zip(counts, times, strict=True)
            )
            line = {"color": look.colour, "dash": dash, "width": width}
            data.append(
                {"mode": "lines", "x": counts, "y": times, "line": line, "hovertext": [*texts]}
            )
            pays = it.break_even_epochs
            said = (
                f"{candidate_label(it)}: breaks even at {pays:.2g} epochs"
                if pays
                else candidate_label(it)
            )
            keys.append(look.key._replace(text=said))
            if pays and first <= pays <= last:
                marker = look.marker(False) | {"size": 12, "line": {"color": PAPER, "width": 1}}
                place = {"x": [pays], "y": [self._total_s(it, pays)]}
                data.append(
                    place | {"mode": "markers", "marker": marker, "hovertext": escape_label(said)}
                )
        decades = [10.0**n for n in range(math.floor(math.log10(first)), 12)]
        axes = {
            "xaxis": log_axis("epochs", **axis_ticks(decades, list(map(format_number, decades)))),
            "yaxis": log_axis(
                "total time", **axis_ticks([*_TIME_TICKS], [*map(format_time, _TIME_TICKS)])
            ),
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
    return {
        "mode": "markers",
        "x": [it.bytes_total for it in candidates],
        "y": [it.samples_per_s for it in candidates],
    }
