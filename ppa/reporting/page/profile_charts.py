"""The report's charts of what a profile measured, each drawn from the SQL that it shows."""

from collections.abc import Iterable
from dataclasses import dataclass

from ppa.reporting.labels import format_interval, format_throughput
from ppa.reporting.page import chart
from ppa.reporting.page.bars import ChartBar, bar_figure
from ppa.reporting.page.chart import Chart, Json, LegendEntry, SplitStyle, SplitStyles, escape_label
from ppa.results.run import Run, fetch_rows
from ppa.results.schema import Connection
from ppa.tabular import Row
from ppa.units import format_count, format_number, format_size

_WORK_COLOURS = chart.STAGE_KIND_COLOURS | {"other": chart.GREY}
_WORK = {kind: kind for kind in _WORK_COLOURS} | {"augment": "augmentation"}
_CACHES = {"cold": chart.SKY, "warm": chart.ORANGE, "memory": chart.RED}
_PREDICTED_CORES = (1, 2, 4, 8, 16)

_TIME = """\
SELECT strategy_id, cache, median(storage_us) AS storage, median(decode_us) AS decode,
    median(transform_us) AS transform, median(augment_us) AS augment,
    greatest(median(cpu_us) - storage - decode - transform - augment, 0) AS other
FROM trials JOIN splits USING (run_id, split, rewrites, codec)
WHERE run_id = {run} AND NOT disturbed
GROUP BY ordinal, split, rewrites, codec, executor, workers, strategy_id, cache
QUALIFY row_number() OVER (
    PARTITION BY split, rewrites, codec, executor
    ORDER BY cache != 'warm', workers DESC, length(strategy_id), cache
) = 1
ORDER BY ordinal, rewrites, strategy_id"""

_SCALING = """\
WITH predicted AS (
    {predictions}
), fastest AS (
    SELECT ordinal, split, rewrites, codec, arg_max(executor, samples_per_s) AS executor
    FROM predicted JOIN splits USING (split, rewrites, codec, eligible)
    WHERE run_id = {run} AND eligible AND codec = 'none' AND workers = {cpus} GROUP BY ALL
)
SELECT ordinal, split, rewrites, workers, samples_per_s, low, high, 'measured' AS basis
FROM strategies JOIN fastest USING (split, rewrites, executor, codec)
WHERE run_id = {run} AND cache = 'warm' AND shuffle = 'full' AND workers > 0
UNION ALL BY NAME
SELECT ordinal, split, rewrites, workers, samples_per_s, 'predicted' AS basis
FROM predicted JOIN fastest USING (split, rewrites, executor, codec)
ORDER BY ordinal, rewrites, workers"""

_CODECS = """\
WITH timed AS (
    SELECT split, rewrites, codec, max(samples_per_s) AS measured FROM strategies
    WHERE run_id = {run} AND cache = 'warm' AND workers = {cpus} GROUP BY ALL
), predicted AS (
    SELECT split, rewrites, codec, max(samples_per_s) AS predicted
    FROM predict({run}, {cpus}, NULL, cold := false) GROUP BY ALL
)
SELECT split, rewrites, codec, bytes_per_sample, coalesce(measured, predicted) AS samples_per_s,
    if(measured IS NULL, 'predicted', 'measured') AS basis
FROM splits JOIN predicted USING (split, rewrites, codec)
LEFT JOIN timed USING (split, rewrites, codec)
WHERE run_id = {run} AND eligible
QUALIFY count(*) OVER (PARTITION BY split, rewrites) > 1
ORDER BY ordinal, rewrites, list_position(['none', 'lz4', 'zstd', 'gzip'], codec)"""

_BY_CACHE = """\
SELECT split, rewrites, cache, strategy_id, samples_per_s, low, high
FROM strategies JOIN splits USING (run_id, split, rewrites, codec)
WHERE run_id = {run} AND codec = 'none'
QUALIFY row_number() OVER (PARTITION BY split, rewrites, cache ORDER BY samples_per_s DESC) = 1
ORDER BY ordinal, rewrites, list_position(['cold', 'warm', 'memory'], cache)"""


@dataclass(frozen=True)
class ProfileCharts:
    """Builds the report's charts of what a profile measured: time, scaling, codecs, caches."""

    run: Run
    styles: SplitStyles
    connection: Connection

    def charts(self) -> list[Chart]:
        return [self._time(), self._scaling(), self._codecs(), self._caches()]

    def _query(self, query: str) -> tuple[str, list[Row]]:
        sql = query.format(run=chart.sql_literal(self.run.run_id), cpus=self.run.about.cpus)
        return sql, fetch_rows(self.connection, sql)

    def _by_split(self, rows: Iterable[Row]) -> dict[SplitStyle, list[Row]]:
        groups: dict[SplitStyle, list[Row]] = {}
        for row in rows:
            groups.setdefault(self.styles.at(row["split"], row["rewrites"]), []).append(row)
        return groups

    def _time(self) -> Chart:
        sql, rows = self._query(_TIME)
        groups = []
        for row in rows:
            total, bars = sum(row[kind] for kind in _WORK), list[ChartBar]()
            for kind, name in _WORK.items():
                text = f"{format_number(total)} µs" if kind == "other" else ""
                hover, start = f"{name}: {format_number(row[kind])} µs", bars[-1].end if bars else 0
                bars.append(ChartBar(row[kind], _WORK_COLOURS[kind], text, hover, start=start))
            most = max(_WORK, key=row.__getitem__)
            share = f"{row[most] / (total or 1):.0%} {_WORK[most]}"
            groups.append((f"{row['strategy_id']}, {row['cache']}: {share}", bars))
        return Chart(
            "time",
            "Where the time goes",
            "Measured CPU time for one sample. Stages that run fused count as augmentation if any "
            "of them is random, and waiting for the disk takes no CPU time.",
            sql,
            bar_figure(groups, "CPU time a sample"),
            [LegendEntry(name, _WORK_COLOURS[kind]) for kind, name in _WORK.items()],
        )

    def _scaling(self) -> Chart:
        cpus = self.run.about.cpus
        counts = sorted({*_PREDICTED_CORES, cpus})
        predictions = "\n    UNION ALL ".join(
            f"SELECT {n} AS workers, * FROM predict({{run}}, {n}, NULL, cold := false)"
            for n in counts
        )
        sql, rows = self._query(_SCALING.replace("{predictions}", predictions))
        groups, data = self._by_split(rows), list[Json]()
        for style, own in groups.items():
            predicted = [row for row in own if row["basis"] == "predicted"]
            timed = [row for row in own if row["basis"] == "measured"]
            spans = [(row["samples_per_s"], row["low"], row["high"]) for row in timed]
            errors = {"error_y": chart.error_bars(spans, style.colour)}
            data += [_curve(style, predicted, True), _curve(style, timed, False) | errors]
        axes = {
            "xaxis": chart.log_axis("workers, a core each", counts),
            "yaxis": chart.log_axis("samples a second"),
        }
        return Chart(
            "scaling",
            "Worker scaling",
            "Warm and uncompressed. Filled marks are measured and dashed lines are predicted; past "
            f"{format_count(cpus, 'core')} they are extrapolated.",
            sql,
            {"data": data, "layout": axes} if data else None,
            [style.legend for style in groups],
        )

    def _codecs(self) -> Chart:
        sql, rows = self._query(_CODECS)
        groups = []
        for style, own in self._by_split(rows).items():
            bars = []
            for row in own:
                rate, size = row["samples_per_s"], row["bytes_per_sample"]
                predicted, line = row["basis"] == "predicted", row["codec"]
                text = format_throughput(rate, predicted)
                bars += [
                    ChartBar(rate, chart.BLUE, text, predicted=predicted, line=line),
                    ChartBar(size, chart.GREY, format_size(size), line=line, panel=1),
                ]
            groups.append((style.name, bars))
        return Chart(
            "codecs",
            "Codecs",
            "Warm, so this shows what a codec costs. What it saves counts only where the disk is "
            "the limit. Hatched bars are predicted.",
            sql,
            bar_figure(groups, "samples a second", "size of a sample"),
        )

    def _caches(self) -> Chart:
        sql, rows = self._query(_BY_CACHE)
        groups = [(it.name, list(map(_cache_bar, own))) for it, own in self._by_split(rows).items()]
        in_memory = any(row["cache"] == "memory" for row in rows)
        untimed = "" if in_memory else ", which --cache memory times"
        return Chart(
            "caches",
            "Cold, warm and memory",
            "Measured, uncompressed. Cold reads come from storage and warm ones from the page "
            f"cache. Memory holds the samples ready{untimed}.",
            sql,
            bar_figure(groups, "samples a second"),
        )


def _cache_bar(row: Row) -> ChartBar:
    rate, span = format_number(row["samples_per_s"]), (row["low"], row["high"])
    hover = f"{row['strategy_id']}: {rate} ({format_interval(*span)})"
    colour = _CACHES[row["cache"]]
    return ChartBar(row["samples_per_s"], colour, rate, hover, interval=span, line=row["cache"])


def _curve(style: SplitStyle, rows: list[Row], predicted: bool) -> Json:
    ys = [row["samples_per_s"] for row in rows]
    return {
        "mode": "lines" if predicted else "markers",
        "x": [row["workers"] for row in rows],
        "y": ys,
        "line": {"color": style.colour, "dash": "dash"},
        "marker": style.marker(predicted),
        "hovertext": [escape_label(f"{style.name}: {format_throughput(y, predicted)}") for y in ys],
    }
