"""A run of `ppa learn`: collect what is missing, then train or adapt a predictor."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from ppa import flags, machine
from ppa.errors import InputError
from ppa.flags import Quantity, StrPath
from ppa.jobs.forecast.resources.bursts import RESOURCES
from ppa.jobs.forecast.resources.collect import (
    MeasuredModel,
    TrainingSetup,
    read_measured_models,
    result_tables,
    work_for,
)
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
"""Numbers of models."""


@dataclass(frozen=True)
class LearnOptions:
    setting: TrainingSetup
    models: int
    seconds: float
    adapt: Path | None
    on_gpu: bool

    @classmethod
    def of(
        cls, ranks: Quantity, method: str, models: Quantity | None, duration: Quantity,
        adapt: StrPath | None,
    ) -> Self:  # fmt: skip
        if not psutil.LINUX or under_torchrun():
            raise InputError(
                "`ppa learn` starts ranks of its own, and reads their sockets through Linux. "
                "Run it there, without torchrun."
            )
        room, ranks = rank_capacity(), flags.parse_count("--ranks", ranks)
        if ranks > (most := room["most_ranks"]):
            raise InputError(
                f"{ranks} ranks would share {format_count(most, 'GPU' if room['on_gpu'] else 'core')}, "
                f"which would blur their bursts. Pass --ranks {most}."
            )
        usual = MODELS_TO_ADAPT if adapt else MODELS_FROM_SCRATCH
        if (
            count := flags.parse_count("--models", usual if models is None else models)
        ) < _MIN_MODELS:
            raise InputError(
                f"--models must be at least {_MIN_MODELS}, so that some can be left out."
            )
        setting = TrainingSetup(
            device=device_name(torch.device("cuda" if room["on_gpu"] else "cpu")),
            cpus=machine.usable_cpus(), ranks=ranks,
            method=flags.parse_choice("--method", method, UPDATE_METHODS),
        )  # fmt: skip
        return cls(
            setting, count, flags.parse_value("--duration", parse_time, duration),
            BUNDLED_PREDICTOR if adapt == "bundled" else Path(adapt) if adapt else None, room["on_gpu"],
        )  # fmt: skip


@dataclass(frozen=True)
class Learnt(TabularResult):
    """As a table, it is its `errors`."""

    run_id: str
    path: Path
    collected: int
    """The models that this run had to train. The rest were in the results file."""
    errors: list[Row] = field(repr=False)
    predictor: ResourcePredictor = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        it = self.predictor
        return {
            "run": self.run_id, "path": str(self.path), "setting": it.setting.model_dump(),
            "learner": it.learner, "models": it.models, "collected": self.collected,
            "error": it.error, "errors": self.errors,
        }  # fmt: skip

    def _rows(self) -> list[Row]:
        return self.errors


def _fit_best_predictor(
    examples: Sequence[MeasuredModel], it: LearnOptions, base: ResourcePredictor | None
) -> tuple[ResourcePredictor, list[Row]]:
    def fit(way: str, some: Sequence[MeasuredModel]) -> ResourcePredictor:
        return (
            base.adapted(some, it.setting) if base else ResourcePredictor.fit(some, it.setting, way)
        )

    ways = ["adapted"] if base else LEARNERS
    errors = {
        way: leave_family_out_errors(examples, lambda _, rest, way=way: fit(way, rest).predict)  # type: ignore[misc]
        for way in ways
    }
    best = min(errors, key=lambda way: errors[way].mean())
    if base:
        errors["unadapted"] = leave_family_out_errors(examples, lambda *_: base.predict)
    errors["mean"] = leave_family_out_errors(examples, lambda _, rest: mean_baseline(rest))
    rows = [
        {
            "predictor": way,
            "all": float(found.mean()),
            **dict(zip(RESOURCES, found.mean((0, 2)).tolist(), strict=True)),
        }
        for way, found in errors.items()
    ]
    return fit(best, examples).model_copy(update={"error": float(errors[best].mean())}), rows


def run_learning(lesson: LearnOptions, out: Path, db: Path, progress: Progress) -> Learnt:
    base, setting = ResourcePredictor.read(lesson.adapt) if lesson.adapt else None, lesson.setting
    ResourcePredictor.claim(out)
    entry, name = RunWriter(db, "learn"), str(setting)
    options = asdict(lesson) | {
        "setting": setting.model_dump(),
        "adapt": base and str(lesson.adapt),
    }
    done = {it.number for it in read_measured_models(db, setting, lesson.models)}
    missing = [number for number in range(lesson.models) if number not in done]

    def report(_: str, row: Row) -> None:
        entry.save(name, options, "running", **result_tables(row, setting))
        progress.advance(1)

    with entry.ending(name, options):
        if missing:
            progress.begin(
                f"Training {format_count(len(missing), 'generated model')}", len(missing)
            )
            work = work_for(missing, setting.method, lesson.seconds)
            run_ranks(RankTask(work, setting.ranks, lesson.on_gpu, "use fewer --ranks"), report)
        progress.begin("Fitting")
        predictor, errors = _fit_best_predictor(
            read_measured_models(db, setting, lesson.models), lesson, base
        )
        predictor.write(out)
    return Learnt(entry.run_id, out, len(missing), errors, predictor)
