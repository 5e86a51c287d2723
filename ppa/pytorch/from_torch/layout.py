"""A dataset's layout, which is how it divides into a source and stages, and its pipeline."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch.utils import data

from ppa.ops.image_decoding import DecodeAsImageFolder
from ppa.pipeline.definitions import Source, Stage
from ppa.pipeline.pipeline import Pipeline, TorchOrigin
from ppa.pipeline.python import Python
from ppa.pipeline.sources import DatasetFiles, PythonSource
from ppa.pytorch.from_torch.calls.finishing import finishing_stage
from ppa.pytorch.from_torch.calls.rerouting import ItemFinisher, Rerouted, Rerouting
from ppa.pytorch.from_torch.encoded_items import DeferredDecoding, EncodedItems, native_decoder
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.torch import DatasetPart, dataset_parts, merge_parts
from ppa.pytorch.from_torch.libraries.torchvision import list_files, open_rgb
from ppa.pytorch.from_torch.mixing import CollateSwap
from ppa.pytorch.from_torch.probe import TransformSite, with_transform
from ppa.pytorch.from_torch.stages import StageListBuilder, TransformChain, unique_name
from ppa.pytorch.from_torch.target_stages import TargetLayout, TargetStageBuilder
from ppa.pytorch.from_torch.untransformed import Placeholder, Untransformed
from ppa.pytorch.from_torch.views import ViewLayout
from ppa.pytorch.item_structure import ItemPath, with_fields_joined


class ItemLayout(NamedTuple):
    """The fields of an item, and its containers around them."""

    fields: Mapping[ItemPath, str]
    structure: Any


@dataclass(frozen=True)
class DatasetLayout:
    """A candidate mapping of a torch dataset onto a ppa source, fields and transform site."""

    fields: Mapping[ItemPath, str]
    main: ItemPath
    """The path of the field that stages work on by default."""
    structure: Any
    files: bool = False
    """ppa reads the files of an `ImageFolder` itself."""
    decoding: DeferredDecoding | None = None
    """For any other dataset, how its images stay encoded until a first stage."""
    own_decoder: bool = False
    rerouting: Rerouting | None = None
    """If there is one, the rest of the layout is that of the `Rerouted` dataset."""
    finished: ItemLayout | None = None
    """If that one's items are suspended: the layout of the items that are made of them."""
    site: TransformSite | None = None
    views: ViewLayout | None = None
    examples: Sequence[Any] | None = None
    """A `tiny_example` of each transform's input, and of the result. None if none is swapped."""
    view_examples: Sequence[Sequence[Any]] = ()
    """The same for each view's own transforms."""
    targets: TargetLayout | None = None
    """In place of `examples`, if the transforms take masks, boxes and such with the image."""
    has_tv_targets: bool = False
    """The transforms take or give torchvision's masks, boxes or keypoints."""
    basic_swaps: bool = False
    """It is split and swapped as by the release that wrote stores of format 1."""
    mixing: CollateSwap | None = None
    default_collate: bool = False
    """Only torch's own function makes the batches that a DataLoader would."""
    pads: bool = False
    """torch can't batch the items, so ppa pads them."""
    unstorable: Mapping[str, str] = field(default_factory=dict)
    rejections: tuple[str, ...] = ()
    """Why each faster layout was turned down, in a sentence."""
    start_method: str | None = None
    stateful: bool = False

    @property
    def runs_whole(self) -> bool:
        return not self.files and self.site is None

    @property
    def main_decoder(self) -> DecodeAsImageFolder | None:
        """ppa's op that can decode the main field, if there is one."""
        if self.decoding:
            return native_decoder(self.decoding.decoders[self.fields[self.main]])
        return DecodeAsImageFolder() if self.files else None


def field_names(paths: Sequence[ItemPath], main: ItemPath, example: Any) -> dict[ItemPath, str]:
    """A unique field name for each path in an item. `example` is the value at `main`."""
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


def view_names(views: ViewLayout, taken: Iterable[str]) -> dict[ItemPath, str]:
    """A field's name for each view, unlike those that are `taken`."""
    stem = "view" + "_" * max((len(name) for name in taken if name.startswith("view")), default=1)
    return {path: f"{stem}{number}" for number, path in enumerate(views.paths, start=1)}


def transforms_of(dataset: Any, layout: DatasetLayout) -> list[Any]:
    """The dataset's single transforms that become stages, without any `target_transform`."""
    if layout.files:
        return flatten_transforms(dataset.transform) if dataset.transform else []
    return layout.site.transforms(dataset) if layout.site else []


def divided_transforms(dataset: Any, layout: DatasetLayout) -> tuple[list[Any], list[list[Any]]]:
    """The transforms that run once for an item, and then those of each view, if it has any."""
    transforms = transforms_of(dataset, layout)
    return layout.views.divide(transforms) if layout.views else (transforms, [])


def _decoding_stages(layout: DatasetLayout) -> list[Stage]:
    """The stages that decode the fields that the source leaves encoded, the main one last."""
    main, stages = layout.fields[layout.main], list[Stage]()
    decoders = layout.decoding.decoders if layout.decoding else {}
    for name in sorted(decoders.keys() - {main}):
        stages.append(
            Python(decoders[name], name=unique_name(f"decode_{name}", stages), field=name)
        )
    if layout.files or main in decoders:
        ours = layout.own_decoder and layout.main_decoder
        stages.append(ours or Python(decoders.get(main, open_rgb), name="decode_image"))
    return stages


def stages_for(dataset: Any, layout: DatasetLayout) -> StageListBuilder:
    """Builds the stages of a dataset that is not a `Subset` or a `ConcatDataset`."""
    if layout.site and layout.targets:
        given = [layout.fields[path] for path in layout.site.field_paths]
        joint = TargetStageBuilder(dataset, layout.site, given, layout.targets)
        joint.stages[:0] = _decoding_stages(layout)
        return joint
    builder = StageListBuilder(layout.own_decoder, layout.basic_swaps)
    transforms, of_views = divided_transforms(dataset, layout)
    for stage in _decoding_stages(layout):
        builder.add(stage)
    if layout.examples is not None:
        builder.add_swapping(TransformChain(transforms, layout.examples))
    else:
        paths = layout.site.field_paths if layout.site else [layout.main]
        builder.add_originals(transforms, [layout.fields[path] for path in paths])
    if layout.views:
        examples = layout.view_examples or [()] * len(of_views)
        names = view_names(layout.views, layout.fields.values())
        builder.add_views(list(names.values()), list(map(TransformChain, of_views, examples)))
    elif layout.examples is not None:
        builder.restore_type(layout.examples[-1])
    if layout.files:
        builder.add_originals(flatten_transforms(dataset.target_transform or []), ["label"])
    return builder


class WatchedItems(PythonSource, in_specs=False):
    """A source of items that were found by watching a dataset. No store of format 1 holds such."""

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"watched": True}


def _each_once(parts: Sequence[DatasetPart], make: Callable[[Any], Any]) -> list[DatasetPart]:
    """The parts, with what `make` gives for each dataset in its place."""
    made = {id(dataset): make(dataset) for dataset, _ in merge_parts(parts)}
    return [(made[id(dataset)], indices) for dataset, indices in parts]


def untransformed_items(parts: list[DatasetPart], layout: DatasetLayout) -> Untransformed:
    """The items that the source gives, before any of their decoding is deferred."""
    classes = [str(name) for name in getattr(parts[0][0], "classes", ())]
    site, placeholder = layout.site, None
    if site:
        placeholder = Placeholder()
        parts = _each_once(parts, lambda it: with_transform(it, site.attribute, placeholder))
    starts = np.cumsum([0, *(len(indices) for _, indices in parts)]).tolist()
    result_paths = site.result_paths if site else ()
    calls = len(result_paths) if layout.views and layout.views.calls is None else 1
    return Untransformed(
        parts, starts, layout.fields, classes, placeholder, result_paths, calls, layout.basic_swaps
    )


def _source(parts: list[DatasetPart], layout: DatasetLayout, returns: str | None) -> Source:
    if layout.files:
        return list_files(parts, [str(name) for name in getattr(parts[0][0], "classes", ())])
    items, field = untransformed_items(parts, layout), layout.fields[layout.main]
    if not (decoding := layout.decoding):
        kind = WatchedItems if layout.rerouting else PythonSource
        return kind(call=items.itself, field=field, returns=returns)
    encoded = EncodedItems(items, decoding)
    if not decoding.lists_files:
        return WatchedItems(call=encoded.itself, field=field)
    files, labels = sorted(decoding.decoders, key=field.__ne__), decoding.label_type is not None
    return DatasetFiles(field=field, files=files, labels=labels, items=encoded)


def _summary(layout: DatasetLayout, builder: StageListBuilder) -> str:
    sentences = list(layout.rejections)
    if layout.runs_whole:
        why = "" if sentences else ": it calls no transform that can run outside it"
        sentences.append(f"The dataset runs whole, as the source{why}.")
        sentences.append("Its items can be stored if they are not random.")
    if builder.swapped:
        swapped = ", ".join(dict.fromkeys(builder.swapped))
        sentences.append(f"Swapped for ppa's ops: {swapped} (swap=False keeps them).")
    if kept := builder.kept:
        sentences.append(f"Run as they are: {', '.join(kept)}.")
    if layout.stateful:
        sentences.append(
            "Its items depend on those read before, so it runs here, as with num_workers=0 "
            "(workers=N gives each worker its own state)."
        )
    elif layout.start_method == "spawn":
        sentences.append("It does not work in forked workers, so they are spawned.")
    elif layout.start_method:
        sentences.append("It works only in this process, so it runs here, as with num_workers=0.")
    return " ".join(sentences)


def make_pipeline(dataset: Any, layout: DatasetLayout, name: str = "pipeline") -> Pipeline:
    """The pipeline that a layout describes. No item is read, and no transform called."""
    parts = own_parts = dataset_parts(dataset)
    if rerouting := layout.rerouting:
        parts = _each_once(parts, lambda it: Rerouted(it, rerouting))
    builder, mixing = stages_for(parts[0][0], layout), layout.mixing
    if mixing:
        builder.add(mixing.op)
        builder.swapped.append(mixing.name)
    structure = layout.structure
    if isinstance(builder, TargetStageBuilder) and builder.joined:
        structure = with_fields_joined(structure, builder.joined, builder.target_field)
    if rerouting and layout.finished:
        finishing, swapped = ItemFinisher.of(own_parts[0][0], rerouting), tuple(builder.swapped)
        builder.add(finishing_stage(finishing, structure, swapped, layout.finished.fields))
        structure = layout.finished.structure
    origin = TorchOrigin(
        dataset,
        structure,
        swapped=tuple(builder.swapped),
        summary=_summary(layout, builder),
        has_tv_targets=layout.has_tv_targets,
        collate=data.default_collate if layout.default_collate else None,
        batch_container=mixing.container if mixing else None,
        stack=data.default_collate,
        pads=layout.pads,
        unstorable=layout.unstorable,
        start_method=layout.start_method,
        stateful=layout.stateful,
        layout=(dataset, layout),
    )
    source = _source(parts, layout, builder.source_returns)
    return Pipeline(name=name, source=source, stages=builder.stages, origin=origin)
