"""Runs `ppa learn`: measures the models that are missing, then fits or adapts a predictor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from ppa import flags, machine
from ppa.errors import InputError
from ppa.flags import Quantity, StrPath
from ppa.jobs.forecast.resources import collect
from ppa.jobs.forecast.resources.bursts import RESOURCES
from ppa.jobs.forecast.resources.collect import MeasuredModel, TrainingSetup, read_measured_models
from ppa.jobs.forecast.resources.predictor import (
    BUNDLED_PREDICTOR,
    LEARNERS,
    ResourcePredictor,
    leave_family_out_errors,
    mean_baseline,
)
from ppa.jobs.ranks.launch import run_ranks
from ppa.jobs.ranks.task import UPDATE_METHODS, RankTask, device_name, rank_capacity, under_torchrun
from ppa.progress import Progress
from ppa.results.recorder import RunWriter
from ppa.tabular import Row, TabularResult
from ppa.units import format_count, parse_time

MODELS_FROM_SCRATCH, MODELS_TO_ADAPT, _MIN_MODELS = 160, 40, 4


@dataclass(frozen=True)
class LearnOptions:
    """What to measure and fit: the checked arguments of `ppa.learn`."""

    setting: TrainingSetup
    models: int
    seconds: float
    adapt: Path | None
    on_gpu: bool

    @classmethod
    def of(
        cls,
        ranks: Quantity,
        method: str,
        models: Quantity | None,
        duration: Quantity,
        adapt: StrPath | None,
    ) -> Self:
        if not psutil.LINUX or under_torchrun():
            raise InputError(
                "`ppa learn` starts ranks of its own, and reads their sockets through Linux. "
                "Run it there, without torchrun."
            )
        capacity, ranks = rank_capacity(), flags.parse_count("--ranks", ranks)
        most, on_gpu = capacity["most_ranks"], capacity["on_gpu"]
        if ranks > most:
            raise InputError(
                f"{ranks} ranks would share {format_count(most, 'GPU' if on_gpu else 'core')}, "
                f"which would blur their bursts. Pass --ranks {most}."
            )
        default = MODELS_TO_ADAPT if adapt else MODELS_FROM_SCRATCH
        count = flags.parse_count("--models", default if models is None else models)
        if count < _MIN_MODELS:
            raise InputError(
                f"--models must be at least {_MIN_MODELS}, so that some can be left out."
            )
        device, cpus = device_name(torch.device("cuda" if on_gpu else "cpu")), machine.usable_cpus()
        method = flags.parse_choice("--method", method, UPDATE_METHODS)
        setting = TrainingSetup(device=device, cpus=cpus, ranks=ranks, method=method)
        seconds = flags.parse_value("--duration", parse_time, duration)
        base = BUNDLED_PREDICTOR if adapt == "bundled" else Path(adapt) if adapt else None
        return cls(setting, count, seconds, base, on_gpu)


@dataclass(frozen=True)
class Learnt(TabularResult):
    """A new resource predictor and its errors: what `ppa.learn` returns.

    As a table, it is its `errors`.
    """

    run_id: str
    path: Path
    collected: int
    """The models that this run had to train. The rest were in the results file."""
    errors: list[Row] = field(repr=False)
    predictor: ResourcePredictor = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "run": self.run_id,
            "path": str(self.path),
            "setting": self.predictor.setting.model_dump(),
            "learner": self.predictor.learner,
            "models": self.predictor.models,
            "collected": self.collected,
            "error": self.predictor.error,
            "errors": self.errors,
        }

    def _rows(self) -> list[Row]:
        return self.errors


def _fit_best_predictor(
    examples: Sequence[MeasuredModel], setting: TrainingSetup, base: ResourcePredictor | None
) -> tuple[ResourcePredictor, list[Row]]:
    """The predictor that does best on families left out, and every candidate's errors."""

    def fit(learner: str, some: Sequence[MeasuredModel]) -> ResourcePredictor:
        return base.adapt(some, setting) if base else ResourcePredictor.fit(some, setting, learner)

    def errors_of(learner: str) -> Any:
        return leave_family_out_errors(examples, lambda _, rest: fit(learner, rest).predict)

    errors = {it: errors_of(it) for it in (["adapted"] if base else LEARNERS)}
    best = min(errors, key=lambda it: errors[it].mean())
    if base:
        errors["unadapted"] = leave_family_out_errors(examples, lambda *_: base.predict)
    errors["mean"] = leave_family_out_errors(examples, lambda _, rest: mean_baseline(rest))
    rows = [
        {"predictor": name, "all": float(found.mean())}
        | dict(zip(RESOURCES, found.mean((0, 2)).tolist(), strict=True))
        for name, found in errors.items()
    ]
    return fit(best, examples).model_copy(update={"error": float(errors[best].mean())}), rows


def run_learning(options: LearnOptions, out: Path, db: Path, progress: Progress) -> Learnt:
    base = ResourcePredictor.read(options.adapt) if options.adapt else None
    ResourcePredictor.check_writable(out)
    writer, setting = RunWriter(db, "learn"), options.setting
    saved = vars(options) | {"setting": setting.model_dump(), "adapt": base and str(options.adapt)}
    done = {it.number for it in read_measured_models(db, setting, options.models)}
    missing = [number for number in range(options.models) if number not in done]

    def report(_: str, row: Row) -> None:
        writer.save(str(setting), saved, "running", **collect.result_tables(row, setting))
        progress.advance(1)

    with writer.ending(str(setting), saved):
        if count := len(missing):
            progress.begin(f"Training {format_count(count, 'generated model')}", count)
            work = partial(collect.measure_models, missing, setting.method, options.seconds)
            run_ranks(RankTask(work, setting.ranks, options.on_gpu, "use fewer --ranks"), report)
        progress.begin("Fitting")
        examples = read_measured_models(db, setting, options.models)
        predictor, errors = _fit_best_predictor(examples, setting, base)
        predictor.write(out)
    return Learnt(writer.run_id, out, count, errors, predictor)
