"""Resource predictors on families left out of training, and adapting to another method."""

import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import arguments, error_summary, log, save, spread

import ppa
from ppa.jobs.forecast.resources.bursts import BURST_FIGURES, RESOURCES
from ppa.jobs.forecast.resources.collect import MeasuredModel, TrainingSetup, read_measured_models
from ppa.jobs.forecast.resources.learn import MODELS_FROM_SCRATCH, MODELS_TO_ADAPT
from ppa.jobs.forecast.resources.predictor import (
    LEARNERS,
    ResourcePredictor,
    leave_family_out_errors,
    mean_baseline,
)
from ppa.jobs.ranks.task import UPDATE_METHODS


def summary(errors: Any) -> dict[str, Any]:
    means = errors.mean(0).tolist()
    each = {
        name: dict(zip(BURST_FIGURES, it, strict=True))
        for name, it in zip(RESOURCES, means, strict=True)
    }
    return error_summary(errors.ravel()) | {"figures": each}


def scored(
    examples: list[MeasuredModel], fit: Callable[[str, list[MeasuredModel]], Any]
) -> tuple[Any, float]:
    """The errors, and the mean time to collect what a fit has used and to make it."""
    costs = []

    def timed(family: str, rest: list[MeasuredModel]) -> Any:
        started = time.perf_counter()
        predictor, used = fit(family, rest)
        costs.append(time.perf_counter() - started + sum(it.elapsed_s for it in used))
        return predictor.predict

    return leave_family_out_errors(examples, timed), statistics.fmean(costs)


def from_scratch(
    examples: list[MeasuredModel], setting: TrainingSetup, kept: dict[Any, ResourcePredictor]
) -> dict[str, Any]:
    def fit(learner: str, family: str, rest: list[MeasuredModel]) -> Any:
        kept[setting.method, learner, family] = made = ResourcePredictor.fit(rest, setting, learner)
        return made, rest

    found = {
        "mean": summary(leave_family_out_errors(examples, lambda _, rest: mean_baseline(rest)))
    }
    for learner in LEARNERS:
        errors, seconds = scored(examples, functools.partial(fit, learner))
        found[learner] = summary(errors) | {"seconds": seconds}
    log(f"{setting.method}: { {name: round(it['mean'], 3) for name, it in found.items()} }")
    return found


def from_few(
    examples: list[MeasuredModel],
    fit: Callable[[str, list[MeasuredModel]], ResourcePredictor],
    count: int,
    rounds: int,
    scratch: dict[str, Any],
) -> dict[str, Any]:
    """Each round draws other runs, never of the family that is tested."""

    def on_a_draw(seed: int, family: str, rest: list[MeasuredModel]) -> Any:
        return fit(family, few := random.Random(seed).sample(rest, count)), few

    found = [scored(examples, functools.partial(on_a_draw, seed)) for seed in range(rounds)]
    return {
        "error": spread([float(errors.mean()) for errors, _ in found]),
        "error_to_scratch": spread([float(errors.mean()) / scratch["mean"] for errors, _ in found]),
        "time_to_scratch": spread([seconds / scratch["seconds"] for _, seconds in found]),
    }


def transfer(
    old: str,
    examples: list[MeasuredModel],
    setting: TrainingSetup,
    scratch: dict[str, Any],
    kept: dict[Any, ResourcePredictor],
    rounds: int,
) -> dict[str, Any]:
    """The predictor that is adapted has not seen the tested family either."""
    best = min(LEARNERS, key=lambda it: scratch[it]["mean"])
    score = functools.partial(from_few, examples, rounds=rounds, scratch=scratch[best])

    def adapt(family: str, few: list[MeasuredModel]) -> ResourcePredictor:
        return kept[old, best, family].adapt(few, setting)

    unadapted = leave_family_out_errors(examples, lambda family, _: kept[old, best, family].predict)
    return {
        "learner": best,
        "unadapted": error_summary(unadapted.ravel()),
        "adapted": {str(it): score(adapt, it) for it in (8, 16, MODELS_TO_ADAPT)},
        "control_afresh": score(
            lambda _, few: ResourcePredictor.fit(few, setting, best), MODELS_TO_ADAPT
        ),
    }


def main() -> None:
    parser = arguments(__doc__, "resources", data=None)
    parser.add_argument("--db", type=Path, help="keeps the runs, so that they are collected once")
    args, data, kept = parser.parse_args(), {}, {}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        db, out = args.db or Path(folder, "db"), Path(folder, "predictor.json")
        for method in UPDATE_METHODS:
            setting = ppa.learn(method=method, out=out, db=db).predictor.setting
            data[method] = read_measured_models(db, setting, MODELS_FROM_SCRATCH), setting
        (interval,) = ppa.sql("SELECT median(interval_ms) AS ms FROM bursts", db=db).to_pylist()
    found = {method: from_scratch(*data[method], kept) for method in UPDATE_METHODS}
    transfers = {
        f"{old} to {new}": transfer(old, *data[new], found[new], kept, args.rounds)
        for old, new in itertools.permutations(UPDATE_METHODS)
    }
    save(args.out, {"interval_ms": interval["ms"], "from_scratch": found, "transfer": transfers})


if __name__ == "__main__":
    main()
