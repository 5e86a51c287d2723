"""ppa on a machine with a GPU: feeding training, `watch`, `forecast`, and loading on all cores.

It needs no network. Without a GPU, the models train on the CPU in small batches.
"""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torchvision
from common import arguments, interleave, jpegs_in, log, paired, save, spread
from cores import scale_with_cores
from peers import Photos, stock_transform
from torch.utils.data import DataLoader, RandomSampler

import ppa
from ppa import machine
from ppa.jobs import models, networks
from ppa.jobs.ranks.trainers import RankTrainer
from ppa.reporting.progress import show_progress
from ppa.sources.demo.folder import write_demo

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
BATCH_SIZE, STEPS = (128, 40) if HAS_GPU else (2, 4)
WATCHED_STEPS, WATCHED_WORKERS = 30, 2
EPOCH_SAMPLES = 50_000
MODELS = {
    "resnet50": torchvision.models.resnet50,
    "vit_small": lambda: torchvision.models.VisionTransformer(224, 16, 12, 6, 384, 1536),
}
PARTS = ("training", "watch", "forecast", "cores")
CONSTANT, CONTROL = "a constant batch", "the constant batch again"

Batches = Iterable[dict[str, torch.Tensor]]


class Training:
    """A model and its optimiser, trained by the usual loop: with bfloat16 on a GPU."""

    def __init__(self, name: str) -> None:
        self._model = MODELS[name]().to(DEVICE, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.001)

    def rate(self, batches: Batches, steps: int, untimed: int = 0) -> float:
        """Samples a second over `steps`, after taking the `untimed` batches that were ready."""
        endless = (batch for _ in itertools.count() for batch in batches)
        for _ in range(untimed):
            next(endless)
        started = time.perf_counter()
        for batch in itertools.islice(endless, steps):
            images, labels = (batch[it].to(DEVICE, non_blocking=True) for it in ("image", "label"))
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_GPU):
                loss = torch.nn.functional.cross_entropy(self._model(images), labels)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            loss.item()  # as most loops do, and so that the GPU's work is over when the clock stops
        return steps * BATCH_SIZE / (time.perf_counter() - started)


def dataloader(data: Path, workers: int, samples: int) -> DataLoader:
    photos = Photos(jpegs_in(data), stock_transform(resizes=False))
    sampler = RandomSampler(photos, num_samples=samples)
    return DataLoader(photos, BATCH_SIZE, sampler=sampler, num_workers=workers, pin_memory=HAS_GPU)


def training(data: Path, rounds: int, scratch: Path) -> dict[str, Any]:
    """Each model's rate from each loader, as a share of its rate from a batch on the device."""
    workers = machine.usable_cpus()
    original = dataloader(data, workers, EPOCH_SAMPLES)
    pipeline = ppa.from_torch(original)
    store = ppa.build(pipeline, scratch / "store", split="decode_image", quiet=True)
    loaders: dict[str, Batches] = {
        "DataLoader": original,
        "ppa, no store": ppa.Loader(pipeline, device=DEVICE, workers=workers),
        "ppa, stored pixels": ppa.Loader(pipeline, store, device=DEVICE, workers=workers),
    }
    constant = [{key: it.to(DEVICE) for key, it in next(iter(original)).items()}]
    loaders |= {CONSTANT: constant, CONTROL: constant}
    # A DataLoader's workers finish their batches at about the same time, so it is timed over two
    # such waves at least, and only after those that it prefetched.
    steps, prefetched, results = max(STEPS, 2 * workers), 2 * workers, {}
    for name in MODELS:
        timed = functools.partial(Training(name).rate, steps=steps, untimed=prefetched)
        timed(constant)
        contenders = {key: lambda _, it=it, timed=timed: timed(it) for key, it in loaders.items()}
        rates = interleave(contenders, range(rounds))
        shares = {key: paired(own, rates[CONSTANT]) for key, own in rates.items()}
        log(f"{name}: " + ", ".join(f"{key} {it['median']:.2f}" for key, it in shares.items()))
        results[name] = {"samples_per_s": spread(rates[CONSTANT]), "to_constant": shares}
    return {"workers": workers} | results


def watch(data: Path, rounds: int, scratch: Path) -> dict[str, Any]:
    """What `watch` says of ResNet-50 with too few workers, against the job's own stopwatch."""
    job, paces = Training("resnet50"), []
    loader = dataloader(data, WATCHED_WORKERS, (WATCHED_STEPS + 1) * BATCH_SIZE)
    in_memory = [next(iter(loader))]

    def watched(_round: int) -> float:
        with ppa.watch(db=scratch / "watch.duckdb", quiet=True) as watching:
            job.rate(loader, WATCHED_STEPS)
        paces.append(watching.diagnosis.to_dict())
        return paces[-1]["samples_per_s"]

    job.rate(in_memory, STEPS)
    contenders = {
        "watched": watched,
        "unwatched": lambda _: job.rate(loader, WATCHED_STEPS, untimed=1),
        "in memory": lambda _: job.rate(in_memory, STEPS),
        "again": lambda _: job.rate(in_memory, STEPS),
    }
    rates = interleave(contenders, range(rounds))
    no_wait = [it["samples_per_s_without_input_wait"] for it in paces]
    return {
        "data_share": spread([it["data_share"] for it in paces]),
        "rate_to_timed": paired(rates["watched"], rates["unwatched"]),
        "no_wait_rate_to_timed": paired(no_wait, rates["in memory"]),
        "control": paired(rates["again"], rates["in memory"]),
    }


def workload(name: str, batch_size: int) -> models.Workload:
    return networks.classifier(MODELS[name](), batch_size, (3, 224, 224), 1000)


def forecast(_data: Path, rounds: int, scratch: Path) -> dict[str, Any]:
    """Each model's forecast step against a timed one, in float32."""
    files = {"db": scratch / "forecast.duckdb", "quiet": True}
    profile, results = scratch / "device.json", {}
    ppa.calibrate(device=DEVICE.type, budget="60s" if HAS_GPU else "20s", out=profile, **files)
    files |= {"device_profile": profile, "batch_size": BATCH_SIZE}
    for measure in ("none", "new"):  # in this order, since the second adds to the profile
        for name in MODELS:
            made = ppa.forecast(functools.partial(workload, name), measure=measure, **files)
            results.setdefault(name, {})[measure] = made
    return {name: score_forecasts(name, made, rounds) for name, made in results.items()}


def score_forecasts(name: str, made: dict[str, ppa.Forecast], rounds: int) -> dict[str, Any]:
    trainer = RankTrainer(workload(name, BATCH_SIZE), DEVICE)

    def step_ms(_round: int) -> float:
        steps = [trainer.step().step_ms for _ in range(max(STEPS // 8, 2))]
        return sum(steps) / len(steps)

    step_ms(0)
    real = interleave({"timed": step_ms, "again": step_ms}, range(rounds))
    timed = spread(real["timed"])
    return {"step_ms": timed, "control": paired(real["again"], real["timed"])} | {
        label: {
            "to_timed": made[measure].step_ms / timed["median"],
            "interval_held": made[measure].low_ms <= timed["median"] <= made[measure].high_ms,
        }
        for measure, label in {"none": "from_the_profile_alone", "new": "with_the_device"}.items()
    }


def cores(data: Path, rounds: int, scratch: Path) -> list[dict[str, Any]]:
    return scale_with_cores("images", data, rounds, scratch)


def main() -> None:
    parser = arguments(__doc__, "gpu" if HAS_GPU else "gpu_without_one", data=None)
    parser.add_argument("--data", type=Path, help="a folder of JPEGs; else they are generated")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args, started = parser.parse_args(), time.monotonic()
    torch.backends.cudnn.benchmark = True
    name = torch.cuda.get_device_name() if HAS_GPU else None
    log(f"Training on {name}." if name else "There is no CUDA GPU, so the models train on the CPU.")
    results: dict[str, Any] = {"gpu": name, "batch_size": BATCH_SIZE, "generated": not args.data}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        scratch = Path(folder).resolve()
        if not args.data:
            with show_progress(quiet=True) as progress:
                write_demo("images", scratch / "demo", True, progress)
        data = args.data or scratch / "demo" / "generated-photos"
        for part in (training, watch, forecast, cores):
            if part.__name__ in args.parts:
                results[part.__name__] = part(data, args.rounds, scratch)
                save(args.out, results | {"elapsed_s": time.monotonic() - started})


if __name__ == "__main__":
    main()
