"""What a decision of `tune` depends on: the dataset, its DataLoader and the machine."""

import json
from typing import Any, Self

import psutil
import xxhash
from pydantic import BaseModel

from ppa import machine
from ppa.pipeline.dependency_scan import PARAMETERS, DependencyScan
from ppa.pipeline.pipeline import Pipeline
from ppa.pytorch.from_torch.libraries.torch import innermost

_CORES_FACTOR, _SIZE_FACTOR = 1.4, 2.0
"""How far the cores may differ before ppa decides again; and the RAM, batches and samples."""


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _is_within(factor: float, first: float, second: float) -> bool:
    return max(first, second) <= factor * min(first, second)


def _without_parameters(recipe: Any) -> Any:
    if isinstance(recipe, dict):
        return {key: _without_parameters(it) for key, it in recipe.items() if key != PARAMETERS}
    return list(map(_without_parameters, recipe)) if isinstance(recipe, list) else recipe


def _transforms_and_switches(dataset: Any) -> dict[str, Any]:
    held = getattr(dataset, "__dict__", {}).items()
    return {name: it for name, it in held if callable(it) or isinstance(it, bool)}


def inner_datasets(pipeline: Pipeline) -> list[Any]:
    """The datasets that the pipeline reads, without any `Subset` or `ConcatDataset` around them."""
    assert pipeline.origin is not None
    return innermost(pipeline.origin.dataset)


class DatasetIdentity(BaseModel, frozen=True):
    """Digests by which a dataset is known again, with its code apart from its data."""

    name: str
    """Of its class."""
    samples: int
    """1 for a stream, whose length is not known before it is stored."""
    code: str
    """Of its code and its transforms."""
    contents: str
    """Of all that it holds, such as its list of files. What is in those is the store's to check."""

    @classmethod
    def of(cls, pipeline: Pipeline, is_stream: bool) -> Self:
        assert pipeline.origin is not None
        datasets = inner_datasets(pipeline)
        settings = DependencyScan(list(map(_transforms_and_switches, datasets))).digests
        return cls(
            name=pipeline.name if is_stream else type(datasets[0]).__name__,
            samples=len(pipeline.origin.dataset),
            code=_digest([_without_parameters(pipeline.recipe()), settings]),
            contents=_digest(
                [pipeline.fingerprint(), pipeline.source.members(), pipeline.origin.state]
            ),
        )

    def costs_alike(self, other: Self) -> bool:
        """Whether what is fastest for the other should be so for this one."""
        same_work = (self.name, self.code) == (other.name, other.code)
        return same_work and _is_within(_SIZE_FACTOR, self.samples, other.samples)

    def may_follow(self, other: Self) -> bool:
        """Whether this may be the other after an edit, of its code or of its samples."""
        return (self.name, self.samples) == (other.name, other.samples) or self.costs_alike(other)


class TuningConditions(BaseModel, frozen=True):
    """The machine, the DataLoader's settings and the options under which a decision was made."""

    cores: int
    ram_bytes: int
    batch_size: int
    num_workers: int
    settings: str
    """A digest of all else, of which any change counts."""

    @classmethod
    def of(cls, dataloader: Any, options: dict[str, Any]) -> Self:
        """`options` are those of `tune` that bear on the choice."""
        collate = dataloader.collate_fn
        settings = [
            type(dataloader).__name__,
            getattr(collate, "__qualname__", type(collate).__name__),
            dataloader.persistent_workers,
            machine.library_versions().get("ppa"),
            options,
        ]
        return cls(
            cores=machine.usable_cpus(),
            ram_bytes=psutil.virtual_memory().total,
            batch_size=dataloader.batch_size or 1,
            num_workers=dataloader.num_workers,
            settings=_digest(settings),
        )

    def is_like(self, other: Self) -> bool:
        return (
            (self.num_workers, self.settings) == (other.num_workers, other.settings)
            and _is_within(_CORES_FACTOR, self.cores, other.cores)
            and _is_within(_SIZE_FACTOR, self.ram_bytes, other.ram_bytes)
            and _is_within(_SIZE_FACTOR, self.batch_size, other.batch_size)
        )
