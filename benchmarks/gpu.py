"""Training ResNet-50 on a CUDA GPU, fed by ppa, by a DataLoader, and by a batch that is there."""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import torch
import torchvision
from common import PIPELINES, arguments, interleave, log, paired, save, spread
from peers import Photos, stock_transform
from torch.utils.data import DataLoader, RandomSampler

import ppa
from ppa.sources.dispatch import list_source

BATCH_SIZE, STEPS = 128, 60


def main() -> None:
    parser = arguments(__doc__, "gpu")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001)

    def train(loader: Iterable[dict[str, torch.Tensor]], steps: int, _round: int) -> float:
        endless = (batch for _ in itertools.count() for batch in loader)
        started = time.perf_counter()
        for batch in itertools.islice(endless, steps):
            images, labels = (
                batch[key].to("cuda", non_blocking=True) for key in ("image", "label")
            )
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            loss.item()  # as most loops do; it leaves a copy nothing to hide behind by luck
        return steps * BATCH_SIZE / (time.perf_counter() - started)

    pipeline = ppa.load(PIPELINES["images"], args.data)
    catalog = list_source(pipeline).catalog
    photos = Photos(
        [args.data / catalog.key(p) for p in range(len(catalog))], stock_transform(True)
    )
    stock_steps = STEPS // 4
    stock = DataLoader(
        photos,
        BATCH_SIZE,
        sampler=RandomSampler(photos, num_samples=stock_steps * BATCH_SIZE),
        num_workers=args.workers,
        persistent_workers=True,
        pin_memory=True,
    )
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        store = ppa.build(pipeline, Path(scratch), split="resize", quiet=True)
        loader = functools.partial(
            ppa.Loader, pipeline, store, batch_size=BATCH_SIZE, workers=args.workers, drop_last=True
        )
        resident = [next(iter(loader(device="cuda")))]
        contenders = {
            "resident": functools.partial(train, resident, STEPS),
            "resident_again": functools.partial(train, resident, STEPS),
            "ppa_device": functools.partial(train, loader(device="cuda"), STEPS),
            "ppa_device_floats": functools.partial(
                train, loader(device="cuda", normalize_on="cpu"), STEPS
            ),
            "ppa_host": functools.partial(train, loader(), STEPS),
            "dataloader": functools.partial(train, stock, stock_steps),
        }
        for contender in contenders.values():
            contender(0)
        rates = interleave(contenders, range(args.rounds))
    ratios = {
        name: paired(values, rates["resident"])
        for name, values in rates.items()
        if name != "resident"
    }
    log(", ".join(f"{name} {ratio['median']:.2f}" for name, ratio in ratios.items()))
    save(
        args.out,
        {
            "gpu": torch.cuda.get_device_name(),
            "workers": args.workers,
            "samples": len(photos),
            "ratio_to_resident": ratios,
            "samples_per_s": {name: spread(values) for name, values in rates.items()},
        },
    )


if __name__ == "__main__":
    main()
