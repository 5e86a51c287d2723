"""Opening several stores as one mixture, for a `Loader` that is given a dict or a list of them."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ppa.engine.collate import as_numbers
from ppa.engine.mixture import MixedIndex
from ppa.engine.sample_index import SampleIndex
from ppa.errors import InputError, StoreError
from ppa.pipeline.fields import OTHER_FIELDS, describe
from ppa.pipeline.parsing import parse_source
from ppa.pipeline.pipeline import Inspection, Pipeline
from ppa.pipeline.sources import PythonSource
from ppa.pipeline.strategy import NONE
from ppa.pytorch.opening import open_samples, require_known_count
from ppa.pytorch.options import Stores
from ppa.storage.locations import Location, is_url, parse_location, storage_path
from ppa.store.manifest import Manifest


def open_mixture(
    pipeline: Pipeline, stores: Stores, verify: bool, start_method: str | None
) -> tuple[Pipeline, MixedIndex]:
    """The stores' samples, and the pipeline as it runs on them. Each store has its own source."""
    if pipeline.origin:
        raise InputError(
            "a pipeline from from_torch has one dataset, and so one store. To mix datasets, give "
            "from_torch a ConcatDataset, and the loader a weight for each sample."
        )
    weights = list(stores.values()) if isinstance(stores, Mapping) else None
    valid = all(isinstance(it, numbers.Real) and 0 <= float(it) < math.inf for it in weights or ())
    if not (stores and valid and any(weights or [True])):
        raise InputError(
            'to mix stores, give each a weight, as in store={"web": 0.8, "code": 0.2}. Weights '
            f"must be finite and not negative, and some above zero, not {stores!r:.200}."
        )
    folders = [parse_location(store).absolute() for store in stores]
    opened = [
        open_samples(_on_source_of(pipeline, it), str(it), verify, start_method) for it in folders
    ]
    first, *others = (_what_must_agree(*it) for it in opened)
    for folder, other in zip(folders[1:], others, strict=True):
        for what in (name for name in first if first[name] != other.get(name, first[name])):
            raise StoreError(
                f"{folders[0]} and {folder} can't be mixed, as they differ in {what}: "
                f"{first[what]!r:.200} and {other[what]!r:.200}. Build them alike."
            )
    for folder, (own, index), weight in zip(folders, opened, weights or (), strict=False):
        if 0 < weight < sum(weights or ()):  # else it would be a share of rows, such as groups
            require_known_count(own, index, f"a weight for {folder}")
    merged = _merged([it.inspection or Inspection() for it, _ in opened])
    index = MixedIndex.of([index for _, index in opened], weights)
    return replace(opened[0][0], inspection=merged), index


def _on_source_of(pipeline: Pipeline, folder: Location) -> Pipeline:
    """The pipeline with the source that a store records, which never runs code or asks a server."""
    manifest = Manifest.read(folder)
    recorded, own = manifest.pipeline["source"], pipeline.source
    if isinstance(own, PythonSource) or recorded["type"] == PythonSource.key:
        return pipeline.with_data(recorded["path"]) if recorded.get("path") else pipeline
    source = parse_source(recorded)
    if source.field != own.field:
        raise StoreError(
            f'{folder} has the field "{source.field}", where the pipeline has "{own.field}". '
            "Build the stores of a mixture with the same fields."
        )
    # A source at a URL is taken on trust, unless samples are read from it.
    is_listed = not is_url(source.path) or any(part.split == NONE for part in manifest.parts)
    named = {storage_path(str(it)).server for it in (folder, *own.options().values())} | {""}
    for url in source.options().values() if is_listed else ():
        if storage_path(str(url)).server not in named:
            raise StoreError(
                f"{folder} needs {url}, on a server that neither the pipeline nor the store's "
                "address names. Pass the pipeline that it was built with."
            )
    return replace(pipeline, source=source)


def _what_must_agree(pipeline: Pipeline, index: SampleIndex) -> dict[str, object]:
    """By its name in an error, each thing that two stores must share if both have it."""
    seen = pipeline.inspection.ragged if pipeline.inspection else {}
    labels = [] if index.catalog.labels is None else ["label"]
    rewrites = index.stores[0].strategy.rewrites
    found: dict[str, object] = {
        "their fields": sorted({*(seen or pipeline.fields()), *labels} - {OTHER_FIELDS}),
        "their classes": list(index.catalog.classes),
        "their rewrites": rewrites and f"{rewrites} at {index.stores[0].strategy.split}",
    }
    online = pipeline.between(index.parts[index.part_of[0]].offline_stages)
    changed = {name for stage in online for name in pipeline.fields_of(stage)}
    for name, value in index.read_samples(np.arange(1), with_label=False)[0].items():
        array = as_numbers(value)
        if name not in changed and value is not None and (array is None or array.size):
            kind = describe(value) if array is None else f"numbers with {array.ndim} axes"
            found[f'the field "{name}"'] = kind
    return found


def _merged(inspections: Sequence[Inspection]) -> Inspection:
    """What holds if a stage or a field is as it was seen on any of the stores."""
    traits, ragged = {}, dict[str, list[int]]()
    for inspection in inspections:
        for name, found in inspection.traits.items():
            if name not in traits or found.needs_process:
                traits[name] = found
        for name, axes in inspection.ragged.items():
            ragged[name] = sorted({*ragged.get(name, ()), *axes})
    return Inspection(traits, ragged)
