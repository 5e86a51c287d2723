"""Converts a dataset whose items can't be read, by the layout that its store has recorded.

At the build that layout was compared with the dataset's own items. Transforms that have changed
since are tried on a made-up image.
"""

import contextlib
import functools
import multiprocessing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.building.staleness import is_same_python
from ppa.engine.workers.inline_pool import INLINE
from ppa.engine.workers.process_pool import run_in_subprocess
from ppa.errors import Error, StoreError
from ppa.pipeline.dependency_scan import PARAMETERS, DependencyScan, digest_of
from ppa.pipeline.pipeline import Pipeline
from ppa.pipeline.sources import DatasetFiles
from ppa.pipeline.user_code import run_user_setup
from ppa.pytorch.from_torch.comparison import op_matches
from ppa.pytorch.from_torch.layout import (
    DatasetLayout,
    divided_transforms,
    make_pipeline,
    stages_for,
    view_names,
)
from ppa.pytorch.from_torch.libraries.torch import innermost
from ppa.pytorch.from_torch.libraries.torchvision import is_image_folder
from ppa.pytorch.from_torch.search import FromTorchOptions
from ppa.pytorch.from_torch.stages import (
    intermediate_values,
    reads_exif,
    tiny_example,
    transform_name,
)
from ppa.pytorch.from_torch.target_stages import TargetExample
from ppa.pytorch.from_torch.views import trace_views
from ppa.pytorch.item_structure import container_keys, with_field_kinds
from ppa.pytorch.without_source import record as records
from ppa.pytorch.without_source.manifest_stages import StoredSource
from ppa.pytorch.without_source.record import OriginRecord
from ppa.store.manifest import Manifest

_SIDES = (512, 2048)
"""Of the made-up image. The second is for a crop that the first is too small for."""


class AbsentDataset:
    """Stands for a dataset of which only the store, and perhaps the transforms, are at hand."""

    def __init__(self, manifest: Manifest, transform: Any = None, target_transform: Any = None):
        self.transform, self.target_transform = transform, target_transform
        self.classes, self._length = list(manifest.classes), manifest.source_samples

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        raise StoreError("the dataset is not on this machine. Read its store with ppa.Dataset.")


class _NeedsSourceError(Exception):
    """What has changed can't be followed without reading the dataset's items."""


def _made_up_image(example: Any, side: int) -> Any:
    """A ramp with the class, mode, dtype and channels of a `tiny_example`."""
    ramp = np.add.outer(np.arange(side), np.arange(side)) * 127 // side
    if isinstance(example, Image.Image):
        return Image.fromarray(ramp.astype(np.uint8)).convert(example.mode)
    if isinstance(example, np.ndarray):
        return (example + ramp[:, :, None]).astype(example.dtype)
    if not isinstance(example, torch.Tensor) or example.ndim != 3:
        raise _NeedsSourceError("its transforms have changed")
    return (example + torch.from_numpy(ramp)).to(example.dtype).as_subclass(type(example))


def _with_examples(dataset: Any, layout: DatasetLayout, image: Any) -> DatasetLayout:
    """The layout with the swaps that the transforms allow on `image`, each of which is checked."""
    shared, of_views = divided_transforms(dataset, layout)
    values = intermediate_values(shared, image)
    in_views = [intermediate_values(own, values[-1]) for own in of_views]
    chains = [shared + own for own in of_views or [[]]]
    names = view_names(layout.views, layout.fields.values()).values() if layout.views else ()
    results = dict(zip(names, (it[-1] for it in in_views), strict=True))
    results = results or {layout.fields[layout.main]: values[-1]}
    layout = replace(
        layout,
        structure=with_field_kinds(layout.structure, results),
        examples=list(map(tiny_example, values)),
        view_examples=[list(map(tiny_example, own)) for own in in_views],
        own_decoder=layout.own_decoder
        and not (isinstance(image, Image.Image) and any(reads_exif(it, image) for it in chains)),
        default_collate=layout.default_collate or any(map(container_keys, results.values())),
    )
    for op, before, replaced in stages_for(dataset, layout).swaps:
        given = intermediate_values(before, image)[-1]
        if not op_matches(op, given, intermediate_values(replaced, given)[-1]):
            raise _NeedsSourceError(
                f"ppa's op for {transform_name(replaced[0])} gives other values"
            )
    return layout


def _tried_on_an_image(dataset: Any, layout: DatasetLayout) -> DatasetLayout:
    assert layout.examples is not None
    small, large = (_made_up_image(layout.examples[0], side) for side in _SIDES)
    with contextlib.suppress(Exception):
        return _with_examples(dataset, layout, small)
    attempt = functools.partial(_with_examples, dataset, layout, large)
    return run_user_setup("trying the changed transforms on an image", attempt)


def _with_transforms(dataset: Any, layout: DatasetLayout, built: Sequence[str]) -> DatasetLayout:
    """The layout for the transforms as they are now. `built` are the digests that they had."""
    transforms = records.single_transforms(dataset, layout)
    if (digests := list(map(digest_of, transforms))) == built:
        return layout
    new = [it for it, digest in zip(transforms, digests, strict=True) if digest not in built]
    if layout.site and layout.site.nested:  # only the values that the layout knows would be kept
        for transform in (it for it in new if DependencyScan(it).digests.keys() - {PARAMETERS}):
            raise _NeedsSourceError(f"{transform_name(transform)} may now give other fields")
    if layout.views and layout.views.calls is not None:
        place = layout.site.field_paths[0] if layout.site else layout.main
        try:
            views = trace_views(transforms[-1], place)
        except Exception:  # the user's code has refused a token, in whatever way
            views = None
        if views is None or views.paths != layout.views.paths:
            raise _NeedsSourceError("its transform now makes other views")
        layout = replace(layout, views=views)
    if targets := layout.targets:  # with no example, a transform runs as it is
        pairs = zip([*digests, None], [*built, ""], strict=False)
        same = next(number for number, (now, was) in enumerate(pairs) if now != was)
        unknown = [TargetExample(None, None, None)] * (len(digests) - same)
        targets = targets._replace(examples=[*targets.examples[: same + 1], *unknown])
        return replace(layout, targets=targets, default_collate=True)
    if layout.examples is None:
        return replace(layout, default_collate=not layout.pads)
    in_worker = multiprocessing.current_process().daemon  # a DataLoader's, which can't fork
    attempt = functools.partial(_tried_on_an_image, records.first_dataset(dataset, layout), layout)
    return run_in_subprocess(attempt, INLINE if in_worker else layout.start_method)


def _with_lines_moved(dataset: Any, layout: DatasetLayout, built: Sequence[int]) -> DatasetLayout:
    """The layout for a script in which the dataset's class has moved up or down."""
    if not layout.rerouting:
        return layout
    lines = zip(
        layout.rerouting.suspension, records.first_lines(dataset, layout), built, strict=True
    )
    moved = tuple(
        replace(it, positions=tuple((line + now - was, column) for line, column in it.positions))
        for it, now, was in lines
    )
    return replace(layout, rerouting=replace(layout.rerouting, suspension=moved))


def _require_alike(dataset: Any, layout: DatasetLayout) -> None:
    """Only the first of several joined datasets gives the stages, and a folder runs no code."""
    parts = innermost(dataset)
    if layout.files and not all(map(is_image_folder, parts)):
        raise _NeedsSourceError("it was built from plain ImageFolders")
    stages = (
        (records.single_transforms(it, layout), layout.files and it.target_transform)
        for it in parts
    )
    if len(parts) > 1 and len(set(map(digest_of, stages))) > 1:
        raise _NeedsSourceError("the joined datasets now have different transforms")


def _for_transform_alone(layout: DatasetLayout) -> DatasetLayout:
    """The layout of an `AbsentDataset`, which has one transform and no code of its own."""
    if layout.runs_whole:
        raise _NeedsSourceError("it holds the dataset's finished items, with no transform left")
    if layout.finished:
        raise _NeedsSourceError("the dataset does more to what its transform gives")
    if (rerouting := layout.rerouting) and len(rerouting.callees) > 1:
        raise _NeedsSourceError("the dataset has several transforms")
    site = layout.site and replace(layout.site, attribute="transform")
    rerouting = rerouting and replace(rerouting, callees=((("transform",),),))
    return replace(layout, site=site, rerouting=rerouting, stateful=False)


def _changed_names(now: Mapping[str, str], was: Mapping[str, str]) -> str:
    return ", ".join(sorted({name for name, _ in now.items() ^ was.items()}))


@dataclass(frozen=True)
class RecordedConversion:
    """Makes a dataset's pipeline for `from_torch` from its store's record, and reads no item."""

    folder: str
    manifest: Manifest
    record: OriginRecord
    layout: DatasetLayout

    def __call__(self, dataset: Any, options: FromTorchOptions, name: str) -> Pipeline:
        is_absent = isinstance(dataset, AbsentDataset)
        try:
            layout = self._for_collate(options, is_absent)
            if is_absent:
                return self._of_transforms(dataset, _for_transform_alone(layout), name)
            return self._of_dataset(dataset, layout, name)
        except _NeedsSourceError as error:
            remedy = "Give the loader the dataset itself" if is_absent else "Undo that"
            raise StoreError(
                f"{self.folder} can't be used like this without its source: {error}. {remedy}, or "
                "build the store again where the source is."
            ) from None

    def _for_collate(self, options: FromTorchOptions, is_absent: bool) -> DatasetLayout:
        layout, mixing, collate = self.layout, self.record.mixing, options.collate
        if mixing and (digest_of(collate) == mixing[1] if collate else is_absent):
            return layout
        was_own = bool(mixing or self.record.collate)  # so no other way to batch was compared
        return replace(layout, mixing=None, default_collate=layout.default_collate or was_own)

    def _of_transforms(self, dataset: AbsentDataset, layout: DatasetLayout, name: str) -> Pipeline:
        one_file = AbsentDataset(self.manifest, dataset.transform, dataset.target_transform)
        vars(one_file).update(root="/", samples=[("/", 0)], _length=1)
        if layout.site and not dataset.transform:
            one_file.transform = []
        layout = _with_transforms(one_file, layout, self.record.transforms)
        pipeline = make_pipeline(one_file, layout, name)
        assert pipeline.origin is not None
        returns = {"returns": getattr(pipeline.source, "returns", None)}
        source = StoredSource.of(self.manifest).model_copy(update=returns)
        return replace(pipeline, source=source, origin=replace(pipeline.origin, dataset=dataset))

    def _of_dataset(self, dataset: Any, layout: DatasetLayout, name: str) -> Pipeline:
        if len(dataset) != (built := self.manifest.source_samples):
            raise _NeedsSourceError(f"the dataset has {len(dataset):,} items, and had {built:,}")
        try:
            _require_alike(dataset, layout)
            layout = _with_lines_moved(dataset, layout, self.record.first_lines)
            layout = _with_transforms(dataset, layout, self.record.transforms)
            pipeline = make_pipeline(dataset, layout, name)
        except (Error, _NeedsSourceError):
            raise
        except Exception as error:  # it lacks an attribute, or a call, that the layout names
            raise _NeedsSourceError("the dataset is not written as it was at the build") from error
        if isinstance(source := pipeline.source, DatasetFiles):
            self._check_listed(source)
        return pipeline

    def _check_listed(self, source: DatasetFiles) -> None:
        """With its files at hand, such a source is compared by reading them."""
        if source.state == (state := self.manifest.pipeline["source"].get("state")):
            return
        changed = _changed_names(records.code_digests(source), self.record.code)
        if changed and is_same_python(self.manifest):
            raise _NeedsSourceError(f"the dataset's code has changed, in: {changed}")
        if records.listing_digest(source) != self.record.listed:
            raise _NeedsSourceError("the dataset now lists other files, labels or values")
        vars(source)["state"] = state  # whatever else it holds has not changed its samples
