"""Forecasts of the seven built-in models on this CPU, against their real steps.

Each round calibrates anew, at a random place among its timings, since the machine's speed drifts.
"""

import functools
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision  # noqa: F401 (so that no fork has to import it)
from common import arguments, error_summary, interleave, paired, save, spread
from scipy.optimize import least_squares

import ppa
from ppa.jobs import models
from ppa.jobs.forecast.capture import capture_step
from ppa.jobs.forecast.kernels.device_profile import DeviceProfile
from ppa.jobs.forecast.step_time import DataParallelSetup, predict_step_time
from ppa.jobs.ranks.trainers import RankTrainer
from ppa.jobs.scaling.communication import NetworkLink

TUNING = """alexnet resnet18 resnet50 googlenet squeezenet1_0 mobilenet_v3_large mnasnet0_75
    shufflenet_v2_x1_5 efficientnet_b1 regnet_y_400mf regnet_x_800mf convnext_small swin_v2_t"""
HELD_OUT = """vgg11 squeezenet1_1 regnet_x_400mf regnet_y_800mf resnet34 resnext50_32x4d densenet121
    mobilenet_v2 mobilenet_v3_small mnasnet1_0 shufflenet_v2_x0_5 shufflenet_v2_x1_0 efficientnet_b0
    convnext_tiny swin_t"""
BATCH_SIZES = {
    "lenet": (16, 64, 256),
    "alexnet": (4, 16, 32),
    "googlenet": (2, 4, 8),
    "inception_v3": (2, 3, 4),
    "resnet50": (2, 4, 8),
    "dlrm": (256, 1024, 4096),
    "transformer": (4, 8, 32),
}
CELLS = [(name, size) for name, sizes in BATCH_SIZES.items() for size in sizes]
ALONE = DataParallelSetup(1, "allreduce", NetworkLink(0, 1, overlaps=True))


def forked(function: Callable[..., float], *given: Any) -> float:
    """So that each starts with a heap of its own, as a training job does."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, given)


def step_ms(name: str, batch_size: int, _: int) -> float:
    trainer = RankTrainer(models.make_workload(name, batch_size), torch.device("cpu"))
    warm_ms = [trainer.step().step_ms for _ in range(2)][-1]
    return statistics.fmean(trainer.step().step_ms for _ in range(max(round(1000 / warm_ms), 2)))


def calibrate(folder: Path, number: int) -> float:
    ppa.calibrate(device="cpu", out=folder / f"{number}.json", db=folder / "db", quiet=True)
    return 1


def by_operation_count(flops: Any, ms: Any, own: Any) -> Any:
    """A fixed cost and a rate, fitted to the real steps of the other models."""

    def predict(logs: Any) -> Any:
        return np.exp(logs[0]) + flops * np.exp(logs[1])

    return predict(least_squares(lambda it: np.log(predict(it) / ms)[~own], [0, -18]).x)[own]


def main() -> None:
    args = arguments(__doc__, "forecast", data=None).parse_args()
    controls = [(name, sizes[0]) for name, sizes in BATCH_SIZES.items()]
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        contenders = {cell: functools.partial(forked, step_ms, *cell) for cell in CELLS}
        contenders |= {(*cell, "again"): contenders[cell] for cell in controls}
        contenders["calibrate"] = functools.partial(forked, calibrate, Path(folder))
        measured = interleave(contenders, range(args.rounds))
        profiles = [DeviceProfile.read(Path(folder, f"{it}.json")) for it in range(args.rounds)]

    graphs = [capture_step(*cell) for cell in CELLS]
    flops = np.array([sum(it.work.flops for it in nodes) for nodes in graphs])
    ms = np.array([statistics.median(measured[cell]) for cell in CELLS])
    owners = (np.array([it == name for it, _ in CELLS]) for name in BATCH_SIZES)
    baseline = np.concatenate([by_operation_count(flops, ms, own) for own in owners]) / ms
    cells, held, single = {}, [], []
    for cell, nodes, plain in zip(CELLS, graphs, baseline, strict=True):
        made = [predict_step_time(nodes, profile, ALONE) for profile in profiles]
        held += [it.low_ms <= ms <= it.high_ms for it, ms in zip(made, measured[cell], strict=True)]
        ratios = paired([it.step_ms for it in made], measured[cell])
        single += ratios["rounds"]
        cells["{} {}".format(*cell)] = {
            "step_ms": spread(measured[cell]),
            "predicted_to_measured": ratios,
            "operation_count_to_measured": plain,
            "fallback_share": statistics.median(it.fallback_share for it in made),
        }
    again = {cell[0]: paired(measured[(*cell, "again")], measured[cell]) for cell in controls}
    summary = {
        "forecast": error_summary(
            it["predicted_to_measured"]["median"] - 1 for it in cells.values()
        ),
        "operation_count": error_summary(baseline - 1),
        "control": error_summary(it["median"] - 1 for it in again.values()),
        "single_rounds": error_summary(it - 1 for it in single),
        "control_in_single_rounds": error_summary(
            it - 1 for each in again.values() for it in each["rounds"]
        ),
        "intervals_held": statistics.fmean(held),
    }
    save(args.out, summary | {"cells": cells, "controls": again})


if __name__ == "__main__":
    main()
