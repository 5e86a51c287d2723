"""The JSON behind the report's interactive map of the best strategy for each machine."""

import shlex
import string
from dataclasses import replace

from ppa.advice.advice import Advice
from ppa.advice.choice import CandidateChoice
from ppa.advice.query import AdviceQuery, format_disk_flag
from ppa.advice.winner_map import WinnerMap, build_winner_map
from ppa.flags import DISK_PRESETS, DiskRating
from ppa.reporting import labels
from ppa.reporting.page.chart import Json, SplitStyles, sql_literal
from ppa.units import format_count, format_number, format_rate, format_size

_SQL = """\
-- One cell, when reads are cold. `ppa recommend` adds intervals, RAM and the storage limit.
SELECT split, rewrites, codec, samples_per_s, bottleneck
FROM predict({run}, {cpus}, 200e6) WHERE eligible"""


def winners_sql(advice: Advice) -> str:
    return _SQL.format(run=sql_literal(advice.run.run_id), cpus=advice.setting.cpus)


def _controls(grid: WinnerMap) -> list[Json]:
    probed = grid.profiled_bytes_per_s

    def disk(rating: DiskRating | None) -> str:
        if rating is None:
            return f"this disk, {format_rate(probed)}" if probed < float("inf") else "this disk"
        preset = rating in DISK_PRESETS.values()
        return format_disk_flag(rating) if preset else format_rate(rating.bytes_per_s)

    axes = {
        "cpus": ("Cores", [format_count(count, "core") for count in grid.cpus]),
        "disk": ("Disk", list(map(disk, grid.disk))),
        "ram": ("RAM", [format_size(it) if it else "none: cold" for it in grid.ram]),
        "storage": ("Storage limit", [format_size(it) if it else "none" for it in grid.storage]),
    }
    return [
        {
            "name": name,
            "title": title,
            "labels": texts,
            "flags": [" ".join(AdviceQuery(**{name: it}).as_flags()) for it in getattr(grid, name)],
            "start": getattr(grid, name).index(getattr(grid.query, name)),
        }
        for name, (title, texts) in axes.items()
    ]


def _abbreviate(rate: float) -> str:
    size, unit = next(it for it in ((1e6, "M"), (1e3, "k"), (1, "")) if rate >= it[0] or not it[1])
    return f"{float(f'{rate / size:.2g}'):g}{unit}"


def _answer(choice: CandidateChoice, winner: int, ties: list[int]) -> Json:
    pick, names = choice.best, [labels.split_label(it.split, it.rewrites) for it in choice.ties]
    tie = "ties with" if choice.verdict == "tie" else "can't be told from"
    stored = format_size(pick.bytes_total) if pick.bytes_total else "nothing"
    interval, cache = labels.format_interval(pick.low, pick.high), labels.describe_cache(pick)
    rate = format_number(pick.samples_per_s)
    return {
        "winner": winner,
        "ties": ties,
        "strategy": pick.strategy_id,
        "brief": ("~" if pick.basis == "predicted" else "") + _abbreviate(pick.samples_per_s),
        "headline": f"{labels.candidate_label(pick)}: {rate} samples/s",
        "tie": f"It {tie} {labels.format_list(names)}." if names else "",
        "detail": f"That is {pick.basis} ({interval}), {cache}. It stores {stored}. "
        f"The limit is {labels.BOTTLENECK_NAMES[pick.bottleneck]}.",
    }


def winner_map_data(advice: Advice, styles: SplitStyles) -> Json:
    grid = build_winner_map(advice)
    named = (it for choice in grid.picks if choice for it in (choice.best, *choice.ties))
    winners = list(
        dict.fromkeys(map(styles.of, sorted(named, key=lambda c: c.blend[0][0].ordinal)))
    )
    # Most cells repeat another's answer, so each is kept once.
    answers: dict[str, tuple[int, Json | None]] = {}
    cells = []
    for choice in grid.picks:
        answer = None
        if choice:
            winner, *ties = (winners.index(styles.of(it)) for it in (choice.best, *choice.ties))
            answer = _answer(choice, winner, ties)
        cells.append(answers.setdefault(repr(answer), (len(answers), answer))[0])
    fixed = replace(grid.query, cpus=None, disk=None, ram=None, storage=None)
    letters = string.ascii_uppercase
    return {
        "controls": _controls(grid),
        "cores": grid.cpus,
        "here": [grid.cpus.index(advice.run.about.cpus), grid.disk.index(None)],
        "winners": [
            {"letter": letters[place % len(letters)], "name": style.name, "colour": style.colour}
            for place, style in enumerate(winners)
        ],
        "answers": [answer for _, answer in answers.values()],
        "cells": cells,
        "command": " ".join(["ppa recommend", shlex.quote(advice.run.run_id), *fixed.as_flags()]),
    }
