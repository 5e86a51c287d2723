"""How wrong the advice is: profile without limits, then measure under limits on other samples.

Every figure of the first profile is scored. Shorter profiles show how steady the pick is.
"""

import argparse
import functools
import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from common import PIPELINES, SPECS, arguments, interleave, log, paired, save

import ppa
from ppa.flags import DiskRating
from ppa.profiling.options import ProfileOptions
from ppa.profiling.sample import choose_sample
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import ProfiledSample, TrialRunner, open_workspace
from ppa.sources.dispatch import list_source

PROFILED_SHARE, CHOOSING_ROUNDS = 0.3, 3
SETTINGS = [(cpus, mb) for mb in (600, 200, 60, 20) for cpus in (2, 1)]
"""Cores and MB/s."""
BATCH_SIZE, PATIENCE = 16, 2
"""The slowest cells get smaller batches, which may take twice as long as a profile allows."""

Key = tuple[int, int, str]
"""A setting and a strategy's id."""


@dataclass
class Case:
    """One pipeline: its profiles, and what was measured under each setting."""

    name: str
    runs: list[ppa.Run]
    samples: int
    choosing: dict[Key, list[float]]
    scoring: dict[Key, list[float]]

    def advice(self, run: ppa.Run, cpus: int, mb: int, **options: Any) -> ppa.Advice:
        return ppa.recommend(run, cpus=cpus, disk=mb * 1e6, dataset_size=self.samples, **options)

    def measured_best(self, cpus: int, mb: int) -> Key:
        singles = [key for key in self.choosing if key[:2] == (cpus, mb) and "=" not in key[2]]
        return max(singles, key=lambda key: statistics.median(self.choosing[key]))

    def share_of_best(self, key: Key) -> dict[str, Any]:
        return paired(self.scoring[key], self.scoring[self.measured_best(*key[:2])])

    def mixes(self) -> list[tuple[int, int, ppa.Candidate]]:
        """For each number of cores, the disk rate at which a mix is predicted to gain most."""
        found = []
        for cpus in (1, 2) if self.name in PIPELINES else ():
            answers = {mb: self.advice(self.runs[0], cpus, mb) for mb in range(60, 400, 20)}
            gains = {
                mb: it.mix.samples_per_s / it.best.samples_per_s
                for mb, it in answers.items()
                if it.mix
            }
            found.append((cpus, mb := max(gains, key=gains.get), answers[mb].mix))
        return found


def divide(name: str, data: Path, folder: Path) -> tuple[ppa.Pipeline, ppa.Pipeline]:
    """The samples that `profile` would choose, and the others, as two folders of links."""
    pipeline = ppa.load(SPECS[name], data)
    listing = list_source(pipeline)
    sample = choose_sample(listing, round(PROFILED_SHARE * len(listing)), seed=0)
    chosen = set(sample.catalog.keys.to_pylist())
    for key in listing.catalog.keys.to_pylist():
        link = folder / ("profiled" if key in chosen else "others") / key
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(data.resolve() / key)
    return pipeline.with_data(folder / "profiled"), pipeline.with_data(folder / "others")


def measure(name: str, args: argparse.Namespace, folder: Path) -> Case:
    data, rounds, repeats = args.data, args.rounds, args.repeats
    profiled, others = divide(name, data, folder)
    listing = list_source(others)
    profile = functools.partial(
        ppa.profile,
        profiled,
        samples=len(listing),
        scratch=folder,
        db=folder / "runs.duckdb",
        batch_size=64 if name in PIPELINES else BATCH_SIZE,
        quiet=True,
    )
    runs = [profile(), *(profile(budget="20s", seed=seed + 1) for seed in range(repeats))]
    case = Case(name, runs, len(listing), {}, {})

    wanted = list(mixes := case.mixes())
    for cpus, mb in SETTINGS + [mix[:2] for mix in mixes]:
        advice, scored = case.advice(runs[0], cpus, mb), (cpus, mb) in SETTINGS
        least = 0 if scored else advice.best.samples_per_s / 2
        plain = (c for c in advice.candidates if c.eligible and c.codec == "none")
        wanted += [(cpus, mb, c) for c in plain if c.samples_per_s > least]
        wanted += [
            (cpus, mb, case.advice(run, cpus, mb).best) for run in runs[: None if scored else 1]
        ]
    with open_workspace(str(folder), others) as space:
        options = ProfileOptions.of(others, budget="60s", batch_size=BATCH_SIZE, seed=0, cpus=2)
        bench = TrialRunner(space, ProfiledSample(listing, listing), options, args.trial)

        def rate(cell: TrialConfig, number: int) -> float:
            return bench.time(cell, number, tries=2)[-1].samples_per_s

        cells = {}
        for cpus, mb, candidate in sorted(wanted, key=lambda cell: -cell[2].samples_per_s):
            cell = TrialConfig(candidate.strategy, "cold", cpus, DiskRating(mb * 1e6))
            bench.batch_size(cell, candidate.samples_per_s * PATIENCE)
            if not bench.prepare(cell, candidate.samples_per_s):
                raise SystemExit(f"{folder} has no room for {cell}")
            cells[cpus, mb, candidate.strategy_id] = functools.partial(rate, cell)
        picks = [(*at, case.advice(runs[0], *at).best.strategy_id) for at in SETTINGS]
        controls = {(*key[:2], "control"): cells[key] for key in picks}
        run = functools.partial(interleave, before_round=bench.new_round, group=lambda key: key[:2])
        case.scoring = run(cells | controls, range(rounds))

        def may_win(key: Key) -> bool:
            rivals = (case.scoring[k] for k in cells if k[:2] == key[:2] and "=" not in k[2])
            return 1.25 * max(case.scoring[key]) > max(map(statistics.median, rivals))

        contenders = {
            key: cell for key, cell in cells.items() if may_win(key) and "=" not in key[2]
        }
        case.choosing = run(contenders, range(rounds, rounds + CHOOSING_ROUNDS))
    return case


def predictions(case: Case, run: ppa.Run) -> list[dict[str, Any]]:
    return [
        {
            "cpus": cpus,
            "disk_mb_per_s": mb,
            "strategy": c.strategy_id,
            "bottleneck": c.bottleneck,
            "predicted": c.samples_per_s,
            "measured": (measured := statistics.median(case.scoring[cpus, mb, c.strategy_id])),
            "error": c.samples_per_s / measured - 1,
            "held": c.low <= measured <= c.high,
            "reach": (c.high / c.low) ** 0.5 - 1,
        }
        for cpus, mb in SETTINGS
        for c in case.advice(run, cpus, mb).candidates
        if (cpus, mb, c.strategy_id) in case.scoring
    ]


def picks(case: Case, run: ppa.Run) -> list[dict[str, Any]]:
    keys = [(*at, case.advice(run, *at).best.strategy_id) for at in SETTINGS]
    return [
        {
            "cpus": key[0],
            "disk_mb_per_s": key[1],
            "pick": key[2],
            "measured_best": case.measured_best(*key[:2])[2],
            "regret": max(0.0, 1 - case.share_of_best(key)["median"]),
        }
        for key in keys
    ]


def accuracy(rows: list[dict[str, Any]]) -> dict[str, float]:
    errors = np.abs([row["error"] for row in rows])
    return {
        "predictions": len(rows),
        "median_error": float(np.median(errors)),
        "p90_error": float(np.quantile(errors, 0.9)),
        "worst_error": float(errors.max()),
        "intervals_held": statistics.fmean(row["held"] for row in rows),
        "median_reach": statistics.median(row["reach"] for row in rows),
    }


def score(case: Case) -> dict[str, Any]:
    first, *repeats = case.runs
    predicted, picked = predictions(case, first), picks(case, first)
    regrets = [[row["regret"] for row in picks(case, run)] for run in repeats]
    worst_regrets = list(map(max, regrets))
    controls = [
        paired(case.scoring[*at, "control"], case.scoring[*at, row["pick"]])["median"]
        for at, row in zip(SETTINGS, picked, strict=True)
    ]
    return {
        "profiled": first.about.sampled,
        "measured_on": case.samples,
        "summary": accuracy(predicted)
        | {
            "mean_regret": statistics.fmean(row["regret"] for row in picked),
            "worst_regret": max(row["regret"] for row in picked),
            "control_range": [min(controls), max(controls)],
        },
        "repeats": repeats
        and accuracy([row for run in repeats for row in predictions(case, run)])
        | {
            "within_10_percent_in_every_setting": sum(regret <= 0.1 for regret in worst_regrets),
            "within_10_percent_by_setting": (np.array(regrets) <= 0.1).sum(axis=0).tolist(),
            "worst_regrets": worst_regrets,
        },
        "mixes": [
            {
                "cpus": cpus,
                "disk_mb_per_s": mb,
                "strategy": mix.strategy_id,
                "predicted": mix.samples_per_s,
                "measured": statistics.median(case.scoring[cpus, mb, mix.strategy_id]),
                "to_best_single": case.share_of_best((cpus, mb, mix.strategy_id)),
            }
            for cpus, mb, mix in case.mixes()
        ],
        "picks": picked,
        "predictions": predicted,
    }


def presto(run: ppa.Run) -> dict[str, Any]:
    """The paper's machine. Its 107 unprocessed samples a second suggest a limit on file reads."""
    machine = {"cpus": 8, "ram": "80GB", "dataset_size": 1_300_000, "disk": "910MB/s"}
    answers = {}
    for name, options in {"bandwidth_only": {}, "107_reads_per_s": {"iops": 107}}.items():
        advice = ppa.recommend(run, **machine, **options)
        answers[name] = {"best": advice.best.strategy_id} | {
            c.strategy_id: {"samples_per_s": c.samples_per_s, "bottleneck": c.bottleneck}
            for c in advice.candidates
            if c.eligible and c.codec == "none"
        }
    return answers


def main() -> None:
    parser = arguments(__doc__, "advice", data="a folder of files for these pipelines")
    parser.add_argument("--pipelines", nargs="+", default=list(PIPELINES), choices=SPECS)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--trial", type=float, default=1.0, help="seconds that a cell is timed")
    args = parser.parse_args()
    results = json.loads(args.out.read_text())["pipelines"] if args.out.exists() else {}
    for name in args.pipelines:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            case = measure(name, args, Path(scratch))
        results[name] = score(case) | ({"presto": presto(case.runs[0])} if name == "images" else {})
        log(f"{name}: {json.dumps(results[name]['summary'])}")
        save(args.out, {"pipelines": results})


if __name__ == "__main__":
    main()
