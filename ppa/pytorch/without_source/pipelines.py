"""The pipeline that `Loader` and `Dataset` run when they are given a store and no pipeline."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch.utils import data

from ppa.building.staleness import stage_change, with_store_rewrites
from ppa.errors import InputError, SpecError, StoreError
from ppa.flags import StrPath
from ppa.pipeline.dependency_scan import digest_of
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.strategy import BATCH_SIZE
from ppa.pytorch.without_source import manifest_stages
from ppa.storage.locations import Location, parse_location
from ppa.store.manifest import Manifest

if TYPE_CHECKING:
    from ppa.pytorch.without_source.record import OriginRecord
    from ppa.pytorch.without_source.recorded_layout import RecordedConversion

# The modules that know of from_torch load torchvision, so they are imported only where needed.


@dataclass(frozen=True)
class StoreArguments:
    """The arguments of a `Loader` or `Dataset` that stand in for its pipeline."""

    transform: Any = None
    target_transform: Any = None
    collate_fn: Any = None
    makes_batches: bool = False
    has_order: bool = False
    """The caller has said how samples are chosen, so no recorded sampler is missed."""

    @property
    def given(self) -> list[str]:
        names = ("transform", "target_transform", "collate_fn")
        return [name for name in names if getattr(self, name) is not None]


@contextlib.contextmanager
def _understood(folder: Location) -> Iterator[None]:
    """Explain a manifest that this release can't make a pipeline of."""
    try:
        yield
    except (SpecError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise StoreError(
            f"the pipeline in {folder} is not one that this release of ppa knows: {cause}. "
            "Upgrade ppa, or give the loader the pipeline."
        ) from None
    except InputError as error:
        raise error if isinstance(error, StoreError) else StoreError(f"{folder}: {error}") from None


def _record_in(manifest: Manifest, folder: Location) -> "OriginRecord":
    from ppa.pytorch.without_source.record import OriginRecord

    if manifest.origin is None:
        again = "again with overwrite=True" if manifest.version == 1 else "again"
        raise StoreError(
            f"{folder} does not record what a torch dataset's items look like, so it needs the "
            f"pipeline that it was built with. If that is from from_torch, build it {again} where "
            "the source is."
        )
    with _understood(folder):
        return OriginRecord.model_validate(manifest.origin)


def _conversion(manifest: Manifest, folder: Location) -> "RecordedConversion":
    from ppa.pytorch.from_torch.layout import DatasetLayout
    from ppa.pytorch.without_source.plain_data import from_plain
    from ppa.pytorch.without_source.recorded_layout import RecordedConversion

    record = _record_in(manifest, folder)
    with _understood(folder):
        layout = from_plain(record.layout)
    if not isinstance(layout, DatasetLayout):
        raise StoreError(
            f"{folder} does not record how its dataset is split, so it needs its source."
        )
    return RecordedConversion(str(folder), manifest, record, layout)


def pipeline_of_dataset(given: Any, store: StrPath) -> Pipeline:
    """The pipeline of a torch dataset or DataLoader, from what its store has recorded of it.

    No item is read. Raises `StoreError` if the store has no record, or is seen not to be this
    dataset's. A change to a stored transform is refused when a loader opens the store.
    """
    from ppa.pytorch.from_torch.convert import from_torch

    manifest = Manifest.read(folder := parse_location(store))
    manifest_stages.require_all_stored(manifest, folder)
    make = _conversion(manifest, folder)
    return from_torch(given, make.record.swap, make.record.split, None, make=make)


def _is_as_built(pipeline: Pipeline, manifest: Manifest) -> bool:
    """Whether a recorded layout needed no change, so that reading items would find it again."""
    from ppa.pytorch.without_source.record import single_transforms

    assert pipeline.origin is not None
    assert manifest.origin is not None
    digests = list(map(digest_of, single_transforms(*pipeline.origin.layout)))
    return digests == manifest.origin["transforms"] and _fits(pipeline, manifest)


def _fits(pipeline: Pipeline, manifest: Manifest) -> bool:
    with contextlib.suppress(StoreError):
        return not stage_change(with_store_rewrites(pipeline, manifest, ""), manifest)
    return False


def _of_dataset_read_or_not(given: Any, store: StrPath) -> Pipeline:
    """The dataset's pipeline: from the record, or if it has changed and can be read, from items."""
    from ppa.pytorch.from_torch.convert import from_torch

    manifest = Manifest.read(parse_location(store))
    swap, split = (bool((manifest.origin or {}).get(it, True)) for it in ("swap", "split"))
    try:
        recorded = pipeline_of_dataset(given, store)
    except InputError as unusable:
        try:
            return from_torch(given, swap, split, None)
        except InputError as unreadable:
            raise unusable from unreadable
    if not _is_as_built(recorded, manifest):
        # A dataset that gives blanks for missing files can be read, but is then split otherwise.
        with contextlib.suppress(InputError):
            if _fits(read := from_torch(given, swap, split, None), manifest):
                return read
    return recorded


def _stand_in_loader(
    dataset: Any, record: "OriginRecord", arguments: StoreArguments, folder: Location
) -> Any:
    """A DataLoader with the recorded settings and the user's collate function, if there is any."""
    settings, collate = record.loader, arguments.collate_fn
    if arguments.makes_batches and record.collate and collate is None:
        raise InputError(
            f"the batches of {folder} were made by {record.collate}, which is code of your own. "
            "Pass it as collate_fn."
        )
    if settings is None:
        return collate and data.DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=collate)
    if settings.sampler and arguments.makes_batches and not arguments.has_order:
        raise InputError(
            f"{folder} was built from a DataLoader with a {settings.sampler}, which a store can't "
            "keep. Pass shuffle, weights or indices, or use that sampler with ppa.Dataset."
        )
    size, shuffle, drop_last = settings.batch_size, settings.shuffle, settings.drop_last
    return data.DataLoader(dataset, size, shuffle, collate_fn=collate, drop_last=drop_last)


def _of_transforms(manifest: Manifest, folder: Location, arguments: StoreArguments) -> Pipeline:
    from ppa.pytorch.from_torch.convert import from_torch
    from ppa.pytorch.without_source.recorded_layout import AbsentDataset

    record = (conversion := _conversion(manifest, folder)).record
    had = {"transform": record.transforms, "target_transform": record.has_target_transform}
    for name in (name for name in had if had[name] and name not in arguments.given):
        raise InputError(f"the dataset of {folder} had a {name} too. Pass it, or [] for none.")
    if arguments.target_transform and not conversion.layout.files:
        raise InputError(
            f"{folder} holds its labels as the dataset gave them. Leave target_transform out."
        )
    dataset = AbsentDataset(manifest, arguments.transform, arguments.target_transform)
    loader = _stand_in_loader(dataset, record, arguments, folder)
    given = dataset if loader is None else loader
    return from_torch(given, record.swap, record.split, manifest.pipeline["name"], make=conversion)


def _with_recorded_origin(
    pipeline: Pipeline, manifest: Manifest, folder: Location, arguments: StoreArguments
) -> Pipeline:
    """The pipeline, with the structure and types that its torch dataset's batches had."""
    from ppa.pytorch.without_source.plain_data import from_plain
    from ppa.pytorch.without_source.recorded_layout import AbsentDataset

    record, collate = _record_in(manifest, folder), arguments.collate_fn
    mixing = record.mixing
    if mixing and collate is not None and digest_of(collate) != mixing[1]:
        mixing, pipeline = None, replace(pipeline, batch_stages=())
    usual = data.default_collate if record.default_collate else None
    with _understood(folder):
        structure, container = from_plain([record.structure, mixing and mixing[0]])
    origin = TorchOrigin(
        dataset := AbsentDataset(manifest),
        structure,
        record.swapped,
        summary="",
        loader=_stand_in_loader(dataset, record, arguments, folder),
        collate=usual if collate is None or mixing else collate,
        batch_container=container,
        stack=data.default_collate,
        pads=record.pads,
    )
    return replace(pipeline, origin=origin)


def _is_of_torch(manifest: Manifest) -> bool:
    source = manifest.pipeline["source"]
    return bool(manifest.origin or manifest.members or source.get("call") == "itself")


def _of_store(folder: Location, arguments: StoreArguments) -> Pipeline:
    manifest = Manifest.read(folder)
    manifest_stages.require_all_stored(manifest, folder)
    with _understood(folder):
        record = _record_in(manifest, folder) if _is_of_torch(manifest) else None
        needed = manifest_stages.stages_needing_code(
            manifest, record.not_built_in if record else ()
        )
    if arguments.given and not record:
        raise InputError(
            f"{arguments.given[0]} is for a store from from_torch, and {folder} is that of a spec. "
            "Give the loader a pipeline with the stages that you want."
        )
    if {"transform", "target_transform"} & {*arguments.given}:
        return _of_transforms(manifest, folder, arguments)
    if needed:
        raise InputError(
            f"{folder} needs the code of {', '.join(needed)}, and a store holds no code. "
            "Give the loader "
            + ("your dataset or DataLoader, or its transform=." if record else "the pipeline too.")
        )
    with _understood(folder):
        pipeline = manifest_stages.pipeline_of_manifest(manifest, folder)
    return _with_recorded_origin(pipeline, manifest, folder, arguments) if record else pipeline


def pipeline_to_load(given: Any, store: Any, arguments: StoreArguments) -> Pipeline:
    """The pipeline for a loader's first arguments: that one, a torch dataset's, or the store's."""
    if given is not None and arguments.given:
        raise InputError(
            f"{arguments.given[0]} is for a store that is loaded by itself. A pipeline or a "
            "dataset has its own, so leave one of the two out."
        )
    if isinstance(given, Pipeline):
        return given
    is_path = isinstance(given, str | os.PathLike)
    if is_path or store is None or isinstance(store, Mapping | list | tuple):
        raise InputError(
            f"a pipeline is needed, not {given!r:.80}. Get one from ppa.load or ppa.from_torch, or "
            'load one store by itself, as in store="store".'
        )
    if given is None:
        return _of_store(parse_location(store), arguments)
    return _of_dataset_read_or_not(given, store)
