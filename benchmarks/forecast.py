"""Forecasts of torchvision models on this CPU, with and without it, against their real steps.

The profile is calibrated once, and every forecast starts from a new copy of it.
"""

import functools
import multiprocessing
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from common import arguments, error_summary, interleave, log, paired, save, spread

import ppa
from ppa.jobs import models, networks
from ppa.jobs.ranks.trainers import RankTrainer

TUNING = """alexnet resnet18 resnet50 googlenet squeezenet1_0 mobilenet_v3_large mnasnet0_75
    shufflenet_v2_x1_5 efficientnet_b1 regnet_y_400mf regnet_x_800mf convnext_small swin_v2_t"""
HELD_OUT = """vgg11 squeezenet1_1 regnet_x_400mf regnet_y_800mf resnet34 resnext50_32x4d densenet121
    mobilenet_v2 mobilenet_v3_small mnasnet1_0 shufflenet_v2_x0_5 shufflenet_v2_x1_0 efficientnet_b0
    convnext_tiny swin_t"""
BATCH_SIZE, SIDE = 12, 112
PRELOADED = ["__main__", "torchvision", "torch._dynamo", "ppa.jobs.forecast.forecast"]


def make(name: str, batch_size: int) -> models.Workload:
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    network = torchvision.models.get_model(name, **options)
    return networks.classifier(network, batch_size, (3, SIDE, SIDE), 1000)


def in_new_process(function: Callable[..., Any], *given: Any) -> Any:
    """So that each starts with an unused heap, as a training job does."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(function, given)


def step_ms(name: str, _round: int) -> float:
    trainer = RankTrainer(make(name, BATCH_SIZE), torch.device("cpu"))
    warm_ms = [trainer.step().step_ms for _ in range(3)][-1]  # the heap grows that long
    return statistics.fmean(trainer.step().step_ms for _ in range(max(round(500 / warm_ms), 3)))


def calibrate(profile: Path) -> None:
    ppa.calibrate(device="cpu", out=profile, db=profile.with_name("db"), quiet=True)


def forecast(name: str, profile: Path, measure: str, _round: int = 0) -> dict[str, float]:
    made = ppa.forecast(
        functools.partial(make, name),
        batch_size=BATCH_SIZE,
        device_profile=shutil.copy(profile, profile.with_name("copy.json")),
        measure=measure,
        db=profile.with_name("db"),
        quiet=True,
    )
    return {it: getattr(made, it) for it in ("step_ms", "low_ms", "high_ms", "measured_share")}


def scores(forecasts: dict[str, list[Any]], real: dict[str, list[float]]) -> dict[str, Any]:
    """Errors of the medians over rounds and of single rounds, and how often intervals held."""
    ratios = {it: paired([made["step_ms"] for made in forecasts[it]], real[it]) for it in real}
    pairs = [pair for it in real for pair in zip(forecasts[it], real[it], strict=True)]
    return {
        "error": error_summary(it["median"] - 1 for it in ratios.values()),
        "error_in_single_rounds": error_summary(it["step_ms"] / ms - 1 for it, ms in pairs),
        "bias": statistics.geometric_mean(it["median"] for it in ratios.values()) - 1,
        "intervals_held": statistics.fmean(it["low_ms"] <= ms <= it["high_ms"] for it, ms in pairs),
        "interval_reach": statistics.median(it["high_ms"] / it["step_ms"] - 1 for it, _ in pairs),
        "measured_share": statistics.fmean(it["measured_share"] for it, _ in pairs),
        "to_real": ratios,
    }


def main() -> None:
    parser = arguments(__doc__, "forecast", data=None)
    parser.add_argument("--models", default="held-out", help="held-out, tuning, or some names")
    parser.add_argument("--profile", type=Path, help="one to use, in place of calibrating")
    args = parser.parse_args()
    names = {"held-out": HELD_OUT, "tuning": TUNING}.get(args.models, args.models).split()
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        profile = Path(folder, "device.json")
        if args.profile:
            shutil.copy(args.profile, profile)
        else:
            in_new_process(calibrate, profile)
        contenders = {}
        for name in names:
            real = functools.partial(in_new_process, step_ms, name)
            timed = functools.partial(in_new_process, forecast, name, profile, "new")
            contenders |= {(name, "real"): real, (name, "again"): real, (name, "device"): timed}
        found = interleave(contenders, range(args.rounds), group=lambda it: it[0])
        alone = {it: [forecast(it, profile, "none")] * args.rounds for it in names}

    steps = {it: found[it, "real"] for it in names}
    again = {it: paired(found[it, "again"], steps[it]) for it in names}
    single = [ratio - 1 for it in again.values() for ratio in it["rounds"]]
    results = {
        "with_the_device": scores({it: found[it, "device"] for it in names}, steps),
        "from_the_profile_alone": scores(alone, steps),
        "control": {
            "error": error_summary(it["median"] - 1 for it in again.values()),
            "error_in_single_rounds": error_summary(single),
            "to_real": again,
        },
    }
    for name, it in results.items():
        log(f"{name}: {it['error']}")
    save(args.out, results | {"step_ms": {it: spread(steps[it]) for it in names}})


if __name__ == "__main__":
    main()
