"""Measures generated models on real ranks, and reads those measurements from a results file."""

import gc
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.model_file import FrozenModel
from ppa.jobs.forecast.resources import bursts
from ppa.jobs.forecast.resources.bursts import BURST_FIGURES, RESOURCES, ResourceReading
from ppa.jobs.forecast.resources.generated_models import family_of, generate_model
from ppa.jobs.forecast.resources.monitor import memory_meter, monitor_resources
from ppa.jobs.forecast.resources.step_graph import StepGraph
from ppa.jobs.ranks.task import ReportFn
from ppa.jobs.ranks.trainers import TRAINERS
from ppa.results import database
from ppa.results.run import fetch_rows
from ppa.tabular import Row
from ppa.units import format_count

_MIN_STEPS = 3
_LATEST_MODELS_SQL = f"""SELECT number, family, graph, elapsed_s, (
    SELECT list([{", ".join(BURST_FIGURES)}] ORDER BY list_position({list(RESOURCES)}, resource))
    FROM _bursts b WHERE (b.run_id, b.number) = (m.run_id, m.number)
) AS figures
FROM _generated_models m WHERE device = ? AND cpus = ? AND ranks = ? AND method = ? AND number < ?
QUALIFY row_number() OVER (
    PARTITION BY number ORDER BY (SELECT started_at FROM _runs WHERE run_id = m.run_id) DESC
) = 1
ORDER BY number"""


class TrainingSetup(FrozenModel):
    """The device, cores, ranks and update method on which resource use was measured."""

    device: str
    cpus: int
    ranks: int
    method: str

    def __str__(self) -> str:
        ranks, cores = format_count(self.ranks, "rank"), format_count(self.cpus, "core")
        return f"{ranks} with {self.method}, on {self.device} with {cores}"


class MeasuredModel(NamedTuple):
    """An example for the predictor: a model's operator graph and measured resource use."""

    number: int
    family: str
    graph: StepGraph
    elapsed_s: float
    figures: Any


def read_measured_models(db: Path, setting: TrainingSetup, count: int) -> list[MeasuredModel]:
    """The latest measurement in this setting of each of the first `count` models that has one."""
    with database.open_for_reading(db) as connection:
        rows = fetch_rows(connection, _LATEST_MODELS_SQL, *setting.model_dump().values(), count)
    for row in rows:
        row["graph"] = StepGraph.from_json(json.loads(row["graph"]))
        row["figures"] = np.array(row["figures"])
    return [MeasuredModel(**row) for row in rows]


def _measure_model(number: int, method: str, seconds: float, device: torch.device) -> Row:
    before = (memory := memory_meter(device))()
    trainer = TRAINERS[method](generate_model(number), device)

    def sample(steps: int, meter: Callable[[], int] = int) -> list[ResourceReading]:
        with monitor_resources(device, meter) as readings:
            for _ in range(steps):
                trainer.step()
        return readings

    readings = sample(steps := trainer.steps_in(seconds, _MIN_STEPS))
    found = bursts.burst_figures(readings, steps)
    # Reading the memory walks the heap, which can halve a rank's speed. So it has steps of its
    # own, from which only its level and its share of a step are taken.
    with_memory = sample(max(steps // 2, 1), lambda: memory() - before)
    burst, idle, amount = bursts.burst_figures(with_memory, 1)[1]
    found[1] = *(it * found[0, :2].sum() / (burst + idle) for it in (burst, idle)), amount
    figures = torch.tensor(found, device=device)
    dist.all_reduce(figures)
    return {
        "steps": steps,
        "interval_ms": 1000 * (readings[-1].at_s - readings[0].at_s) / (len(readings) - 1),
        "figures": (figures / dist.get_world_size()).tolist(),
    }


def _graph_json(number: int, on_gpu: bool) -> str:
    calls = capture_step(lambda _: generate_model(number), 1, on_gpu=on_gpu)
    return json.dumps(StepGraph.of(calls))


def measure_models(
    numbers: Sequence[int], method: str, seconds: float, device: torch.device, report: ReportFn
) -> None:
    """Train each model for `seconds` as one of the ranks, and report it as it ends."""
    for number in numbers:
        gc.freeze()  # so that collecting takes no time, if earlier garbage is gone
        started = time.monotonic()
        graph = _graph_json(number, device.type == "cuda") if dist.get_rank() == 0 else None
        row = {"number": number, "family": family_of(number), "graph": graph}
        row |= _measure_model(number, method, seconds, device)
        gc.collect()
        report("model", row | {"elapsed_s": time.monotonic() - started})


def result_tables(row: Row, setting: TrainingSetup) -> dict[str, list[Row]]:
    """The results file's rows for a model that `measure_models` has reported."""
    rows = [
        {"number": row["number"], "resource": name, **dict(zip(BURST_FIGURES, three, strict=True))}
        for name, three in zip(RESOURCES, row["figures"], strict=True)
    ]
    model = {key: it for key, it in row.items() if key != "figures"} | setting.model_dump()
    return {"_generated_models": [model], "_bursts": rows}
