"""What every timed loader has in common: long epochs of normalised images."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Epochs:
    run: Callable[[], Iterable[Any]]
    """Gives an epoch's batches of images: tensors, or lists with a tensor for each view."""
    prefetched: int
    """The most batches that it makes before they are asked for."""
    settle: Callable[[], object] = lambda: None
    """Takes the batches that it holds from one epoch into the next."""
    release: Callable[[], object] = lambda: None
    """Lets go of files that its workers have mapped, so that they can be evicted."""


def shuffled_dataloader(
    dataset: Dataset, batch_size: int, workers: int, passes: int, **options: Any
) -> DataLoader:
    """A DataLoader whose epoch goes over the dataset `passes` times, each in a new order."""
    return DataLoader(
        dataset,
        batch_size,
        sampler=RandomSampler(dataset, num_samples=passes * len(dataset)),
        num_workers=workers,
        persistent_workers=True,
        **options,
    )


def dataloader_epochs(loader: DataLoader, field: str | int) -> Epochs:
    prefetched = loader.prefetch_factor * loader.num_workers
    return Epochs(lambda: (batch[field] for batch in loader), prefetched)


def normalizing(epochs: Epochs) -> Epochs:
    """The same epochs, with their uint8 batches normalised in this process.

    Workers that send bytes, as timm's loader has them do, fill a quarter of the shared memory.
    That is much faster than normalising each sample in them. Each batch overwrites the last, which
    saves page faults too.
    """
    torch.set_num_threads(1)  # more would only take the workers' cores
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    @functools.cache
    def buffer(_view: int, shape: torch.Size) -> torch.Tensor:
        return torch.empty(shape)

    def normalize(images: Any, view: int = 0) -> Any:
        if isinstance(images, list):
            return [normalize(it, number) for number, it in enumerate(images)]
        return buffer(view, images.shape).copy_(images).sub_(mean).mul_(1 / std)

    return replace(epochs, run=lambda: map(normalize, epochs.run()))


def ppa_epochs(loader: Any, field: str | int) -> Epochs:
    # Neither of its executors queues more than four tasks for each worker, and two besides.
    return Epochs(lambda: (batch[field] for batch in loader), 4 * loader.workers + 2)


def endless_epochs(batches: Iterator[Any], steps: int, prefetched: int) -> Epochs:
    """Epochs that are runs of `steps` batches from one stream, and so have no start to pay for."""
    return Epochs(
        lambda: itertools.islice(batches, steps),
        prefetched,
        settle=lambda: list(itertools.islice(batches, prefetched)),
    )


def dali_epochs(pipeline: Any, steps: int, images_of: Callable[[list[Any]], Any]) -> Epochs:
    """`images_of` is given the pipeline's outputs, as torch tensors that share their memory."""

    def batches() -> Iterator[Any]:
        while True:
            yield images_of([torch.from_dlpack(it.as_tensor()) for it in pipeline.run()])

    return endless_epochs(batches(), steps, pipeline.prefetch_queue_depth + 1)
