"""What stands for a stream once it is in a store, and so has a length and takes any order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from ppa.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class StoredStream:
    """The dataset of a stream's pipeline. It has a length, and its samples come from a loader."""

    given: Any
    """The stream or DataLoader that `from_torch` was given."""
    count: int | None
    shards: int | None
    """The most workers among which the stream divides itself, if that is known."""
    length: int = 1
    """That of the store, once one is open."""

    def __len__(self) -> int:
        return self.length

    def loader(
        self,
        batch_size: int | None,
        shuffle: bool,
        drop_last: bool,
        collate: Callable[[Any], Any],
        workers: int,
    ) -> Any:
        """A DataLoader that holds the stream's settings, as a map-style dataset's would."""
        dataset: Any = self
        loader = data.DataLoader(
            dataset, batch_size, shuffle, collate_fn=collate, drop_last=drop_last
        )
        loader.num_workers = workers  # set apart, since torch would warn of too many again
        return loader


def with_stored_length(pipeline: Pipeline, length: int) -> Pipeline:
    """A stream's pipeline with the length of its store. Any other is returned as it is."""
    origin = pipeline.origin
    if origin is None or not isinstance(origin.dataset, StoredStream):
        return pipeline
    dataset = replace(origin.dataset, length=length)
    if (loader := origin.loader) is not None:
        shuffle = isinstance(loader.sampler, data.RandomSampler)
        settings = loader.batch_size, shuffle, loader.drop_last, loader.collate_fn
        loader = dataset.loader(*settings, loader.num_workers)
    return replace(pipeline, origin=replace(origin, dataset=dataset, loader=loader))
