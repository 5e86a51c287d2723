"""ppa beside a DataLoader, warm, on datasets as people write them: a table of paths and labels."""

import functools
import statistics
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from common import (
    arguments,
    interleave,
    jpegs_in,
    log,
    paired,
    read_into_page_cache,
    save,
    spread,
)
from contender import Contender, first_batch_and_window, passes_over, started
from epochs import MEAN, STD, Epochs, dataloader_epochs, ppa_epochs, shuffled_dataloader
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import ppa

SPLITS = ("packed", "decode_image")
RATIOS = [
    *((name, "dataloader") for name in ("none", *SPLITS)),
    ("decode_image_again", "decode_image"),
]


class CropAndFlip(Dataset):
    def __init__(self, photos: str) -> None:
        paths = list(map(str, jpegs_in(Path(photos))))
        self.table = pd.DataFrame({"path": paths, "label": range(len(paths))})
        self.prepare = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        row = self.table.iloc[index]
        image = Image.open(row["path"]).convert("RGB")
        return self.prepare(image), row["label"]


class TwoViews(CropAndFlip):
    def __getitem__(self, index: int) -> Any:
        row = self.table.iloc[index]
        image = Image.open(row["path"]).convert("RGB")
        return [self.prepare(image), self.prepare(image)], row["label"]


class DoesMore(CropAndFlip):
    def __getitem__(self, index: int) -> Any:
        row = self.table.iloc[index]
        image = self.prepare(Image.open(row["path"]).convert("RGB"))
        return image.clamp(-2, 2), torch.tensor(row["label"])


class SkipsDamaged(CropAndFlip):
    def __getitem__(self, index: int) -> Any:
        try:
            return super().__getitem__(index)
        except OSError:
            return self[(index + 1) % len(self)]


DATASETS = {it.__name__: it for it in (CropAndFlip, TwoViews, DoesMore, SkipsDamaged)}


@dataclass(frozen=True)
class Work:
    dataset: str
    photos: str
    stores: str
    batch_size: int
    workers: int

    def original(self) -> DataLoader:
        dataset = DATASETS[self.dataset](self.photos)
        passes = passes_over(len(dataset))
        return shuffled_dataloader(dataset, self.batch_size, self.workers, passes)


def open_epochs(loader: str, **fields: Any) -> Epochs:
    work, split = Work(**fields), loader.removesuffix("_again")
    if loader == "dataloader":
        return dataloader_epochs(work.original(), 0)
    store = None if split == "none" else Path(work.stores, split)
    pipeline = ppa.from_torch(work.original(), quiet=True)
    return ppa_epochs(ppa.Loader(pipeline, store, workers=work.workers), 0)


def measure(work: Work, rounds: int, seconds: float) -> dict[str, Any]:
    pipeline, sizes = ppa.from_torch(work.original(), quiet=True), {}
    for split in SPLITS:
        store = ppa.build(pipeline, Path(work.stores, split), split=split, quiet=True)
        sizes[split] = store.bytes_total / len(store)
    names = dict.fromkeys(name for pair in RATIOS for name in pair)
    setups = {name: {"loader": name, **asdict(work)} for name in names}
    makers = {name: functools.partial(Contender, "hand_written", setups[name]) for name in names}
    with started(makers, first_batch_and_window) as (contenders, abouts):
        assert len({str(about["shapes"]) for about in abouts.values()}) == 1
        timed = {
            name: lambda _, it=it: it.window(seconds)["samples_per_s"]
            for name, it in contenders.items()
        }
        refill = functools.partial(read_into_page_cache, Path(work.photos), Path(work.stores))
        rates = interleave(timed, range(rounds), refill, lambda it: it.removesuffix("_again"))
    ratios = {f"{a} ÷ {b}": paired(rates[a], rates[b]) for a, b in RATIOS}
    log(f"  dataloader: {statistics.median(rates['dataloader']):,.0f} samples/s")
    log("\n".join(f"  {name}: {it['median']:.2f}" for name, it in ratios.items()))
    log("\n".join(f"  {split}: {size / 1000:.0f} kB a sample" for split, size in sizes.items()))
    rates_spread = {name: spread(it) for name, it in rates.items()}
    return {"ratios": ratios, "samples_per_s": rates_spread, "bytes_per_sample": sizes}


def main() -> None:
    parser = arguments(__doc__, "hand_written")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least that a window lasts")
    args, results = parser.parse_args(), {}
    for name in args.datasets:
        log(name)
        with tempfile.TemporaryDirectory(dir=args.scratch) as stores:
            work = Work(name, str(args.data.resolve()), stores, args.batch_size, args.workers)
            results[name] = measure(work, args.rounds, args.seconds)
    save(args.out, results)


if __name__ == "__main__":
    import hand_written  # so that the datasets' classes are those that the contenders import

    hand_written.main()
