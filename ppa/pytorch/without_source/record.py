"""What a store's manifest keeps of the torch dataset and DataLoader that it was built from."""

import contextlib
import hashlib
from dataclasses import replace
from typing import Any

from pydantic import BaseModel
from torch.utils import data

from ppa.errors import Error
from ppa.pipeline.definitions import Stage
from ppa.pipeline.dependency_scan import PARAMETERS, DependencyScan, digest_of
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import DatasetFiles
from ppa.pipeline.user_code import callable_name
from ppa.pytorch.from_torch.calls.object_paths import object_at
from ppa.pytorch.from_torch.calls.rerouting import Rerouted
from ppa.pytorch.from_torch.layout import DatasetLayout, stages_for, transforms_of
from ppa.pytorch.from_torch.libraries.torch import dataset_parts
from ppa.pytorch.from_torch.target_stages import rules_and_transforms
from ppa.pytorch.samplers import DataLoaderSampling
from ppa.pytorch.without_source.manifest_stages import parse_built_in
from ppa.pytorch.without_source.plain_data import to_plain
from ppa.sources.catalog import iter_strings
from ppa.sources.dataset_files import list_dataset_files


class LoaderRecord(BaseModel, frozen=True):
    """A DataLoader's settings."""

    batch_size: int | None
    shuffle: bool
    drop_last: bool
    sampler: str | None
    """The class of its sampler or batch sampler, if that does more than shuffle and shard."""


class OriginRecord(BaseModel, frozen=True):
    """The manifest's key `origin`. `structure` and `layout` are as `to_plain` gives them."""

    structure: Any
    swap: bool
    split: bool
    swapped: tuple[str, ...]
    pads: bool
    default_collate: bool
    collate: str | None
    """The name of the user's collate function, unless a batch stage stands in for it."""
    mixing: tuple[Any, str] | None
    """If one does: the class of the function's batches, and its digest."""
    loader: LoaderRecord | None
    not_built_in: list[str]
    """The stages that their entries in the manifest's `pipeline` do not describe in full."""
    layout: Any = None
    transforms: list[str] = []
    """A digest of each of the dataset's single transforms."""
    has_target_transform: bool = False
    first_lines: list[int] = []
    """Where each function that the layout stops in the middle began in its file."""
    listed: str | None = None
    """If ppa listed the dataset's files: a digest of their names, labels and other values."""
    code: dict[str, str] = {}
    """Then also digests of the dataset's own code."""


def first_dataset(dataset: Any, layout: DatasetLayout) -> Any:
    """What the layout finds the transforms in."""
    first = dataset_parts(dataset)[0][0]
    return Rerouted(first, layout.rerouting) if layout.rerouting else first


def single_transforms(dataset: Any, layout: DatasetLayout) -> list[Any]:
    """The transforms that the layout has an example before and after, if it has examples."""
    first = first_dataset(dataset, layout)
    found = layout.site and layout.targets and rules_and_transforms(first, layout.site)
    return found[1] if found else transforms_of(first, layout)


def first_lines(dataset: Any, layout: DatasetLayout) -> list[int]:
    first, stopped = dataset_parts(dataset)[0][0], layout.rerouting and layout.rerouting.suspension
    return [object_at(first, it.path).__code__.co_firstlineno for it in stopped or ()]


def listing_digest(source: DatasetFiles) -> str:
    """Of all that the dataset says of its samples, wherever its files lie. None is opened."""
    listing, digest = list_dataset_files(source), hashlib.sha256()
    labels = () if listing.catalog.labels is None else listing.catalog.labels.tolist()
    values = listing.records.versions() if listing.records else ()
    for column in (iter_strings(listing.catalog.keys), labels, values, listing.catalog.classes):
        for value in column:
            digest.update(ascii(value).encode() + b"\n")
    return digest.hexdigest()[:16]


def code_digests(source: DatasetFiles) -> dict[str, str]:
    """Of the dataset's functions and the variables that they use, without its transforms."""
    datasets = [getattr(it, "dataset", it) for it, _ in source.items.items.pieces[:1]]
    return {k: it for k, it in DependencyScan(datasets).digests.items() if k != PARAMETERS}


def _loader_record(loader: Any, samples: int) -> LoaderRecord:
    sampling = DataLoaderSampling.of(loader)
    shuffle = sampling.plain_shuffle(samples, own_generator=False)
    if type(sampling.sampler) is data.DistributedSampler:
        shuffle = sampling.sampler.shuffle
    size = sampling.batch_size
    if sampling.gives_batches:
        size = getattr(sampling.sampler, "batch_size", None) or 64
    return LoaderRecord(
        batch_size=size,
        shuffle=shuffle is not False,
        drop_last=sampling.drop_last,
        sampler=type(sampling.sampler).__name__ if shuffle is None else None,
    )


def _is_described(stage: Stage) -> bool:
    with contextlib.suppress(Error, ValueError):
        parsed = parse_built_in(stage.to_spec(), of_torch=True)
        return type(parsed) is type(stage) and parsed.model_dump() == stage.model_dump()
    return False


def _of_layout(pipeline: Pipeline, dataset: Any, layout: DatasetLayout) -> dict[str, Any]:
    made = len(stages_for(first_dataset(dataset, layout), layout).stages)
    made += bool(layout.mixing) + bool(layout.finished)
    if made != len(pipeline.stages) + len(pipeline.batch_stages):
        return {}  # the others would be lost
    found = {
        "layout": to_plain(replace(layout, rejections=())),
        "transforms": list(map(digest_of, single_transforms(dataset, layout))),
        "has_target_transform": layout.files
        and bool(first_dataset(dataset, layout).target_transform),
        "first_lines": first_lines(dataset, layout),
    }
    if isinstance(source := pipeline.source, DatasetFiles):
        found |= {"listed": listing_digest(source), "code": code_digests(source)}
    return found


def record_of(pipeline: Pipeline, samples: int) -> dict[str, Any] | None:
    """The record of a pipeline from `from_torch`. None if its items' structure can't be written."""
    origin, of_layout = pipeline.origin, {}
    assert origin is not None
    try:
        structure = to_plain(origin.structure)
    except (TypeError, Error):
        return None
    if origin.layout is not None:
        with contextlib.suppress(TypeError, Error):
            of_layout = _of_layout(pipeline, *origin.layout)
    is_default, container = origin.collate is data.default_collate, origin.batch_container
    stages = (*pipeline.stages, *pipeline.batch_stages)
    return OriginRecord(
        structure=structure,
        swap=origin.swap,
        split=origin.split,
        swapped=origin.swapped,
        pads=origin.pads,
        default_collate=is_default,
        collate=None if is_default or origin.collate is None else callable_name(origin.collate),
        mixing=container and (to_plain(container), digest_of(origin.own_collate)),
        loader=None if origin.loader is None else _loader_record(origin.loader, samples),
        not_built_in=[stage.name for stage in stages if not _is_described(stage)],
        **of_layout,
    ).model_dump(mode="json")
