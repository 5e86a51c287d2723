"""How a dataset divides into a source and stages, and the pipeline that this describes."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch.utils import data

from ppa.ops.image_decoding import DecodeAsImageFolder
from ppa.pipeline.definitions import Source
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.python import Python
from ppa.pipeline.sources import FileList, PythonSource
from ppa.pytorch.from_torch.adapters import open_rgb
from ppa.pytorch.from_torch.probe import TransformSite, flatten_transforms, with_transform
from ppa.pytorch.from_torch.stages import StageListBuilder
from ppa.pytorch.from_torch.untransformed import Placeholder, Untransformed
from ppa.pytorch.item_structure import ItemPath

DatasetPart = tuple[Any, np.ndarray]
"""A dataset, and the indices that are taken from it."""


@dataclass(frozen=True)
class DatasetLayout:
    """What reading a dataset's items has shown. It is plain data, so a worker can send it back."""

    fields: Mapping[ItemPath, str]
    main: ItemPath
    """The path of the field that stages work on by default."""
    structure: Any
    files: bool = False
    """ppa reads the files of an `ImageFolder` itself."""
    own_decoder: bool = False
    seam: TransformSite | None = None
    examples: Sequence[Any] | None = None
    """A stand-in for what each transform gets, and for the result. None if none is swapped."""
    default_collate: bool = False
    """Only torch's own function makes the batches that a DataLoader would."""
    pads: bool = False
    """torch can't batch the items, so ppa pads them."""
    unstorable: Mapping[str, str] = field(default_factory=dict)
    differences: tuple[str, ...] = ()
    """Why each faster layout was turned down."""
    start_method: str | None = None
    stateful: bool = False

    @property
    def runs_whole(self) -> bool:
        return not self.files and self.seam is None


def dataset_parts(dataset: Any, indices: np.ndarray | None = None) -> list[DatasetPart]:
    """The datasets inside any `Subset`s and `ConcatDataset`s, in the order of the items."""
    indices = np.arange(len(dataset)) if indices is None else indices
    if type(dataset) is data.Subset:
        inner: Any = dataset.dataset
        chosen = np.asarray(dataset.indices, np.int64)[indices]
        return dataset_parts(inner, np.where(chosen < 0, chosen + len(inner), chosen))
    if type(dataset) is not data.ConcatDataset:
        return [(dataset, indices)]
    ends = np.array([0, *dataset.cumulative_sizes])
    owners = np.searchsorted(ends, indices, "right") - 1
    cuts = np.flatnonzero(np.diff(owners)) + 1
    return [
        piece
        for run, owner in zip(np.split(indices, cuts), owners[[0, *cuts]], strict=True)
        for piece in dataset_parts(dataset.datasets[owner], run - ends[owner])
    ]


def merge_parts(pieces: Sequence[DatasetPart]) -> list[DatasetPart]:
    """Each dataset once, with all the indices that are taken from it."""
    taken = defaultdict(list)
    for dataset, indices in pieces:
        taken[id(dataset)].append(indices)
    datasets = {id(dataset): dataset for dataset, _ in pieces}
    return [(dataset, np.concatenate(taken[key])) for key, dataset in datasets.items()]


def field_names(paths: Sequence[ItemPath], main: ItemPath, example: Any) -> dict[ItemPath, str]:
    """A name of its own for each path."""
    names = {path: ".".join(map(str, path)) or "value" for path in paths}
    names |= {(1,): "label"} if (1,) in names else {}
    if not any(isinstance(step, str) for step in main) or names[main] in ("label", "index"):
        names[main] = "image" if isinstance(example, Image.Image) else "input"
        names[main] += "_" * (list(names.values()).count(names[main]) - 1)
    taken = set[str]()
    for path in names:
        while names[path] in taken:
            names[path] += "_"
        taken.add(names[path])
    return names


def transforms_of(dataset: Any, layout: DatasetLayout) -> list[Any]:
    """Those of the main field, which become stages."""
    if layout.files:
        return flatten_transforms(dataset.transform) if dataset.transform else []
    return layout.seam.steps(dataset) if layout.seam else []


def stages_for(dataset: Any, layout: DatasetLayout) -> StageListBuilder:
    """The stages, for a dataset that is not a `Subset` or a `ConcatDataset`."""
    chain, transforms = StageListBuilder(), transforms_of(dataset, layout)
    if layout.files:
        ours = layout.own_decoder
        chain.add(DecodeAsImageFolder() if ours else Python(open_rgb, name="decode_image"))
    if layout.examples is not None:
        chain.add_swapping(transforms, layout.examples, layout.own_decoder)
    else:
        paths = layout.seam.paths if layout.seam else [layout.main]
        chain.add_as_they_are(transforms, [layout.fields[path] for path in paths])
    if layout.files:
        chain.add_as_they_are(flatten_transforms(dataset.target_transform or []), ["label"])
    return chain


def _source(pieces: list[DatasetPart], layout: DatasetLayout, returns: str | None) -> Source:
    classes = [str(name) for name in getattr(pieces[0][0], "classes", ())]
    datasets = [dataset for dataset, _ in merge_parts(pieces)]
    if layout.files:
        root = os.path.commonpath([os.path.abspath(it.root) for it in datasets])
        listed = (dataset.samples[index] for dataset, indices in pieces for index in indices)
        inside = os.path.join(root, "")
        samples = [(os.path.abspath(path).removeprefix(inside), int(n)) for path, n in listed]
        return FileList(path=root, samples=samples, classes=classes)
    placeholder = None
    if layout.seam:
        placeholder = Placeholder()
        bare = {id(it): with_transform(it, layout.seam.attribute, placeholder) for it in datasets}
        pieces = [(bare[id(dataset)], indices) for dataset, indices in pieces]
    starts = np.cumsum([0, *(len(indices) for _, indices in pieces)]).tolist()
    places = layout.seam.places if layout.seam else ()
    items = Untransformed(pieces, starts, layout.fields, classes, placeholder, places)
    return PythonSource(call=items.itself, field=layout.fields[layout.main], returns=returns)


def _summary(layout: DatasetLayout, chain: StageListBuilder) -> str:
    said = list(layout.differences)
    if layout.runs_whole:
        why = "" if said else ": it has no transform, or does more to what that returns"
        said.append(f"The dataset runs whole, as the source{why}.")
        said.append("Its items can be stored if they are not random.")
    if chain.swapped:
        swapped = ", ".join(chain.swapped)
        said.append(f"Swapped for ppa's ops: {swapped} (swap=False or --no-swap keeps them).")
    if kept := [stage.name for stage in chain.stages if isinstance(stage, Python)]:
        said.append(f"Run as they are: {', '.join(kept)}.")
    if layout.stateful:
        said.append(
            "Its items depend on those read before, so it runs here, as with num_workers=0 "
            "(workers=N gives each worker its own state)."
        )
    elif layout.start_method == "spawn":
        said.append("It does not work in forked workers, so they are spawned.")
    elif layout.start_method:
        said.append("It works only in this process, so it runs here, as with num_workers=0.")
    return " ".join(said)


def make_pipeline(dataset: Any, layout: DatasetLayout, name: str = "pipeline") -> Pipeline:
    """The dataset's pipeline. No item is read, and no transform called."""
    pieces = dataset_parts(dataset)
    chain = stages_for(pieces[0][0], layout)
    origin = TorchOrigin(
        dataset,
        layout.structure,
        swapped=tuple(chain.swapped),
        summary=_summary(layout, chain),
        collate=data.default_collate if layout.default_collate else None,
        stack=data.default_collate,
        pads=layout.pads,
        unstorable=layout.unstorable,
        start_method=layout.start_method,
        stateful=layout.stateful,
    )
    source = _source(pieces, layout, chain.source_returns)
    return Pipeline(name=name, source=source, stages=chain.stages).made_from(origin=origin)
