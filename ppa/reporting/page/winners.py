"""The map of winners: the atlas in words, so that the page's script only looks answers up."""

import shlex
import string
from dataclasses import replace

from ppa.advice.advice import Advice
from ppa.advice.candidate import Candidate
from ppa.advice.query import AdviceQuery, format_disk_flag
from ppa.advice.scenario import TrainingScenario
from ppa.advice.winner_map import WinnerMap, build_winner_map
from ppa.flags import DISK_PRESETS, DiskRating
from ppa.reporting.page.chart import Json, SplitStyles, sql_literal
from ppa.reporting.summary import BOTTLENECK_NAMES, candidate_label, describe_cache, format_interval
from ppa.units import format_count, format_number, format_rate, format_size

_SQL = """\
-- One cell, when reads are cold. `ppa recommend` adds intervals, RAM and the storage limit.
SELECT split, rewrites, codec, samples_per_s, bottleneck
FROM predict({run}, {cpus}, 200e6) WHERE eligible"""


def winners_sql(advice: Advice) -> str:
    return _SQL.format(run=sql_literal(advice.run.run_id), cpus=advice.setting.cpus)


def _controls(advice: Advice, atlas: WinnerMap) -> list[Json]:
    probed = TrainingScenario.of(advice.run, AdviceQuery()).store.bytes_per_s

    def disk(rating: DiskRating | None) -> str:
        if rating is None:
            return "this disk" + f", {format_rate(probed)}" * (probed < float("inf"))
        preset = rating in DISK_PRESETS.values()
        return format_disk_flag(rating) if preset else format_rate(rating.bytes_per_s)

    labels = {
        "cpus": ("Cores", [format_count(count, "core") for count in atlas.cpus]),
        "disk": ("Disk", list(map(disk, atlas.disk))),
        "ram_bytes": ("RAM", [format_size(it) if it else "none: cold" for it in atlas.ram_bytes]),
        "storage_bytes": (
            "Storage limit",
            [format_size(it) if it else "none" for it in atlas.storage_bytes],
        ),
    }
    return [
        {
            "name": name.removesuffix("_bytes"),
            "title": title,
            "labels": texts,
            "flags": [
                " ".join(AdviceQuery(**{name: it}).as_flags()) for it in getattr(atlas, name)
            ],
            "start": getattr(atlas, name).index(getattr(atlas.question, name)),
        }
        for name, (title, texts) in labels.items()
    ]


def _format_short_rate(rate: float) -> str:
    size, unit = next(it for it in ((1e6, "M"), (1e3, "k"), (1, "")) if rate >= it[0] or not it[1])
    return f"{float(f'{rate / size:.2g}'):g}{unit}"


def _answer(pick: Candidate, winner: int) -> Json:
    stored = format_size(pick.bytes_total) if pick.bytes_total else "nothing"
    return {
        "winner": winner,
        "strategy": pick.strategy_id,
        "brief": "~" * (pick.basis == "predicted") + _format_short_rate(pick.samples_per_s),
        "headline": f"{candidate_label(pick)}: {format_number(pick.samples_per_s)} samples/s",
        "detail": f"That is {pick.basis} ({format_interval(pick.low, pick.high)}), {describe_cache(pick)}. "
        f"It stores {stored}. The limit is {BOTTLENECK_NAMES[pick.bottleneck]}.",
    }


def winner_map_data(advice: Advice, looks: SplitStyles) -> Json:
    atlas = build_winner_map(advice)
    picks = sorted(filter(None, atlas.picks), key=lambda pick: pick.blend[0][0].ordinal)
    winners = list(dict.fromkeys(map(looks.of, picks)))
    # Most cells repeat another's answer, so each is kept once.
    answers: dict[str, tuple[int, Json | None]] = {}
    cells = []
    for pick in atlas.picks:
        answer = _answer(pick, winners.index(looks.of(pick))) if pick else None
        cells.append(answers.setdefault(repr(answer), (len(answers), answer))[0])
    fixed = replace(atlas.question, cpus=None, disk=None, ram_bytes=None, storage_bytes=None)
    letters = string.ascii_uppercase
    return {
        "controls": _controls(advice, atlas),
        "cores": atlas.cpus,
        "here": [atlas.cpus.index(advice.run.about.cpus), atlas.disk.index(None)],
        "winners": [
            {"letter": letters[place % len(letters)], "name": look.name, "colour": look.colour}
            for place, look in enumerate(winners)
        ],
        "answers": [answer for _, answer in answers.values()],
        "cells": cells,
        "command": " ".join(["ppa recommend", shlex.quote(advice.run.run_id), *fixed.as_flags()]),
    }
