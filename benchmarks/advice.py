"""How wrong the advice is: profile a part without limits, then measure the rest under limits.

Every round profiles afresh, and then times what that profile predicts.
"""

import argparse
import functools
import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from advice_pipelines import BATCH_SIZES, BUDGETS, CASES, IN_PROCESSES, Folders
from common import arguments, interleave, log, paired, save

import ppa
from ppa.engine.document_groups import documents_of
from ppa.engine.inspection import inspect_stages
from ppa.engine.sample_index import SampleIndex
from ppa.engine.spooling import preview_samples
from ppa.flags import DiskRating
from ppa.profiling.options import ProfileOptions
from ppa.profiling.sample import choose_sample
from ppa.profiling.trial import TrialConfig
from ppa.profiling.trial_runner import ProfiledSample, TrialRunner, open_workspace
from ppa.results.records import TrialRecord
from ppa.sources.listing import SourceListing

PROFILED_SHARE = 0.3
SETTINGS = [(2, 2000), (1, 2000), (2, 600), (1, 200)]
"""Cores and MB/s."""
MIXED = ("images", "imagenet")
SLOWEST_SHARE = 0.1
"""A store that is predicted to give less than this share of the best rate is not timed."""
PICK, MIX, CONTROL = "the pick", "the mix", "the control"


class Cell(NamedTuple):
    """What is predicted and timed in every round: a split, the pick or a mix, in a setting."""

    cpus: int
    mb_per_s: int
    name: str


@dataclass(frozen=True)
class Timing:
    """One round's prediction for a cell, and its trial on the samples that were not profiled."""

    predicted: ppa.Candidate
    trial: TrialRecord


Timings = dict[Cell, list[Timing]]


def advise(run: ppa.Run, cpus: int, mb_per_s: int) -> ppa.Advice:
    return ppa.recommend(run, cpus=cpus, disk=mb_per_s * 1e6)


def mix_settings(run: ppa.Run) -> list[tuple[int, int]]:
    """For each number of cores, the disk rate at which a mix is predicted to gain most."""

    def gain(setting: tuple[int, int]) -> float:
        advice = advise(run, *setting)
        return advice.mix.samples_per_s / advice.best.samples_per_s if advice.mix else 0

    return [max(((cpus, mb) for mb in range(60, 620, 40)), key=gain) for cpus in (1, 2)]


def predict(run: ppa.Run, mixed_at: list[tuple[int, int]]) -> dict[Cell, ppa.Candidate]:
    found = {}
    for setting in SETTINGS:
        advice = advise(run, *setting)
        least = advice.best.samples_per_s * SLOWEST_SHARE
        for it in advice.candidates:
            if it.eligible and it.codec == "none" and (it.samples_per_s > least or not it.build_s):
                found[Cell(*setting, it.split)] = it
        found[Cell(*setting, PICK)] = advice.best
    found[Cell(*SETTINGS[0], CONTROL)] = found[Cell(*SETTINGS[0], PICK)]
    for setting in mixed_at:
        if (advice := advise(run, *setting)).mix:
            found |= {Cell(*setting, MIX): advice.mix, Cell(*setting, PICK): advice.best}
    return found


def unprofiled(listing: SourceListing, run: ppa.Run) -> SourceListing:
    profiled = choose_sample(listing, run.about.sampled, seed=0)
    return listing.take(np.flatnonzero(~np.isin(listing.catalog.ids, profiled.catalog.ids)))


def time_cells(
    runner: TrialRunner, run: ppa.Run, predicted: dict[Cell, ppa.Candidate], number: int
) -> dict[Cell, Timing]:
    """Time each cell once. Cells of one strategy share a trial, apart from the control."""
    keys = {}
    for cell, it in sorted(predicted.items(), key=lambda item: -item[1].samples_per_s):
        config = TrialConfig(it.strategy, "cold", cell.cpus, DiskRating(cell.mb_per_s * 1e6))
        runner.batch_size(config, it.samples_per_s, run.stages[-1].bytes_out)
        if not runner.prepare(config, it.samples_per_s):
            raise SystemExit(f"the scratch folder has no room for {config}")
        keys[cell] = config, cell.name == CONTROL
    trials = {key: functools.partial(runner.time, key[0], tries=2) for key in keys.values()}
    timed = interleave(trials, range(number, number + 1), runner.new_round)
    return {cell: Timing(predicted[cell], timed[key][0][-1]) for cell, key in keys.items()}


def measure(
    name: str, pipeline: ppa.Pipeline, scratch: Path, args: argparse.Namespace
) -> tuple[ppa.Run, Timings]:
    """The last profile, and every round's timings."""
    listing, size = preview_samples(pipeline), BATCH_SIZES.get(name, 64)
    profile = functools.partial(
        ppa.profile,
        pipeline,
        samples=round(PROFILED_SHARE * len(documents_of(listing))),
        budget=BUDGETS.get(name, args.budget),
        batch_size=size,
        executors="processes" if name in IN_PROCESSES else None,
        scratch=scratch,
        db=scratch / f"{name}.duckdb",
        quiet=True,
    )
    pipeline = inspect_stages(pipeline, SampleIndex.from_source(pipeline, listing), reruns=True)
    options = ProfileOptions.of(pipeline, budget=args.budget, batch_size=size, seed=0, cpus=2)
    rest, timings = unprofiled(listing, run := profile()), defaultdict[Cell, list[Timing]](list)
    mixed_at = mix_settings(run) if name in MIXED else []
    with open_workspace(str(scratch), pipeline) as space:
        sample = ProfiledSample(rest, rest, run.about.outputs_per_sample)
        runner = TrialRunner(space, sample, options, args.trial)
        for number in range(args.rounds):
            run = profile() if number else run
            for cell, timing in time_cells(runner, run, predict(run, mixed_at), number).items():
                timings[cell].append(timing)
    return run, dict(timings)


def rates(timings: list[Timing]) -> list[float]:
    return [it.trial.samples_per_s for it in timings]


def prediction(cell: Cell, timings: list[Timing]) -> dict[str, Any]:
    """The paired error; and each profile's own, against the median trial of its strategy."""
    predicted, singles = [it.predicted for it in timings], []
    for it in predicted:
        same = [other for other in timings if other.predicted.strategy_id == it.strategy_id]
        measured = statistics.median(rates(same))
        held, reach = it.low <= measured <= it.high, (it.high / it.low) ** 0.5 - 1
        singles.append({"error": it.samples_per_s / measured - 1, "held": held, "reach": reach})
    return cell._asdict() | {
        "strategy": statistics.mode(it.strategy_id for it in predicted),
        "bottleneck": statistics.mode(it.bottleneck for it in predicted),
        "measured": statistics.median(rates(timings)),
        "error": paired([it.samples_per_s for it in predicted], rates(timings))["median"] - 1,
        "singles": {key: [it[key] for it in singles] for key in singles[0]},
    }


def accuracy(rows: list[dict[str, Any]]) -> dict[str, float]:
    errors = np.abs([row["error"] for row in rows])
    by_cpu = np.abs([row["error"] for row in rows if row["bottleneck"] == "cpu"])
    single = {key: [it for row in rows for it in row["singles"][key]] for key in rows[0]["singles"]}
    return {
        "predictions": len(rows),
        "median_error": float(np.median(errors)),
        "p90_error": float(np.quantile(errors, 0.9)),
        "cpu_bound": len(by_cpu),
        "cpu_bound_median_error": float(np.median(by_cpu)) if len(by_cpu) else 0,
        "single_median_error": float(np.median(np.abs(single["error"]))),
        "single_p90_error": float(np.quantile(np.abs(single["error"]), 0.9)),
        "intervals_held": statistics.fmean(single["held"]),
        "median_reach": statistics.median(single["reach"]),
    }


def predictions(timings: Timings) -> list[dict[str, Any]]:
    """One for each split, and for each pick that is compressed."""

    def is_scored(cell: Cell) -> bool:
        if cell.name == PICK:
            return statistics.mode(it.predicted.codec for it in timings[cell]) != "none"
        return cell.name not in (MIX, CONTROL)

    return [prediction(it, timings[it]) for it in timings if it[:2] in SETTINGS and is_scored(it)]


def score(timings: Timings) -> dict[str, Any]:
    def ratio(cell: Cell, name: str) -> float:
        """The median ratio of its rate to another's in that setting, in the rounds with both."""
        ours, theirs = (
            {it.trial.round: it.trial.samples_per_s for it in timings[key]}
            for key in (cell, cell._replace(name=name))
        )
        return statistics.median(ours[number] / theirs[number] for number in ours.keys() & theirs)

    splits = [it for it in timings if it.name not in (PICK, MIX, CONTROL)]
    rows = predictions(timings)
    return {
        "summary": accuracy(rows)
        | {
            "worst_pick_to_best": min(1 / ratio(it, PICK) for it in splits),
            "control": ratio(Cell(*SETTINGS[0], CONTROL), PICK),
        },
        "mixes": [
            prediction(it, timings[it]) | {"to_best_single": ratio(it, PICK)}
            for it in timings
            if it.name == MIX
        ],
        "predictions": rows,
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
    parser = arguments(__doc__, "advice")
    parser.add_argument("--shared", type=Path, required=True, help="has coco, html, speech, video")
    parser.add_argument("--pipelines", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--made", type=Path, help="keeps the generated data for the next run")
    parser.add_argument("--budget", default="30s", help="of each profile")
    parser.add_argument("--trial", type=float, default=0.4, help="seconds that a cell is timed")
    args = parser.parse_args()
    results = json.loads(args.out.read_text())["pipelines"] if args.out.exists() else {}
    for name in args.pipelines:
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            pipeline = CASES[name](name, Folders(args.data, args.shared, args.made or Path(folder)))
            run, timings = measure(name, pipeline, Path(folder), args)
        results[name] = {"profiled": run.about.sampled} | score(timings)
        results[name] |= {"presto": presto(run)} if name == "images" else {}
        log(f"{name}: {json.dumps(results[name]['summary'])}")
        every = [row for result in results.values() for row in result["predictions"]]
        save(args.out, {"budget": args.budget, "all": accuracy(every), "pipelines": results})


if __name__ == "__main__":
    main()
