"""Finding the fastest layout of a dataset that gives what the dataset itself gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from torchvision.datasets import folder as folders

from ppa.errors import Error, InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch import comparison
from ppa.pytorch.from_torch.comparison import DatasetComparison, DatasetMismatchError
from ppa.pytorch.from_torch.layout import (
    DatasetLayout,
    dataset_parts,
    field_names,
    merge_parts,
    transforms_of,
)
from ppa.pytorch.from_torch.probe import DatasetProbe
from ppa.pytorch.from_torch.stages import intermediate_values, reads_exif, tiny_example
from ppa.pytorch.item_structure import ItemPath, common_paths, structure_of, value_at

FOLDERS_PROBED = 4
"""Of a concatenation of `ImageFolder`s, which all have the same transforms."""


@dataclass(frozen=True)
class FromTorchOptions:
    """What the user asked of `from_torch`, and how their DataLoader batches."""

    swap: bool
    split: bool
    is_loader: bool
    collate: Any
    one_process: bool
    """The dataset is not known to be read by several workers today."""


def _alike(values: Sequence[Any]) -> bool:
    return all(
        it is values[0] or DependencyScan(it).digests == DependencyScan(values[0]).digests
        for it in values
    )


def _is_image_folder(dataset: Any) -> bool:
    """Whether ppa can list its files and labels in its place."""
    usual = getattr(type(dataset), "__getitem__", None) is folders.DatasetFolder.__getitem__
    if not usual or dataset.loader not in (folders.default_loader, folders.pil_loader):
        return False
    kinds = {type(label) for _, label in dataset.samples}
    return len(kinds) == 1 and (int in kinds or issubclass(kinds.pop(), np.integer))


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, DatasetMismatchError | Error) else repr(error)
    return text.splitlines()[0].split(". ")[0].rstrip(".")


class LayoutSearch:
    """Tries the layouts from the fastest to the plainest. It reads items, so a worker runs it."""

    def __init__(self, dataset: Any, choices: FromTorchOptions, patience_s: int = 0) -> None:
        """The process is killed if the first read of an item takes over `patience_s`."""
        self._choices, pieces = choices, merge_parts(dataset_parts(dataset))
        datasets = [dataset for dataset, _ in pieces]
        self._has_files = (
            choices.split
            and all(map(_is_image_folder, datasets))
            and _alike([(it.transform, it.target_transform) for it in datasets])
        )
        probed = pieces[:FOLDERS_PROBED] if self._has_files else pieces
        self._probes = [DatasetProbe(*piece, patience_s=patience_s) for piece in probed]
        self._items = [item for probe in self._probes for item in probe.items]
        self.slowest_s = max(probe.slowest_s for probe in self._probes)

    def _layout(
        self, paths: list[ItemPath], main: ItemPath, example: Any, **rest: Any
    ) -> DatasetLayout:
        fields = field_names(paths, main, example)
        return DatasetLayout(fields, main, structure_of(self._items[0], fields), **rest)

    def _layouts(self) -> Iterator[DatasetLayout]:
        first, item = self._probes[0], self._items[0]
        paths = common_paths(self._items, whole_lists=self._choices.collate is not None)
        if self._has_files and common_paths([item]) == [(0,), (1,)]:
            yield self._layout([(0,), (1,)], (0,), Image.Image(), files=True)
        elif self._choices.split and (seam := first.seam()):
            seams = [(seam, seam.steps(first.dataset))]
            for probe in self._probes[1:]:
                other = probe.seam()
                seams.append((other, other and other.steps(probe.dataset)))  # type: ignore[arg-type]
            # A transform that makes one value into several can't be a stage on one field.
            if _alike(seams) and set(seam.paths) <= set(paths):
                example = value_at(first.bare(seam.attribute)[0], seam.paths[0])
                yield self._layout(paths, seam.paths[0], example, seam=seam)
        yield self._layout(paths, paths[0], value_at(item, paths[0]))
        yield self._layout([()], (), item, default_collate=True)

    def _checked(self, layout: DatasetLayout) -> DatasetLayout:
        """The layout, with all that comparing has shown. Raises if it gives other items."""
        comparisons = [DatasetComparison(probe, layout) for probe in self._probes]
        for each in comparisons:
            each.check_items()
            each.check_seeding()
        if self._choices.collate:
            comparisons[0].check_collate(self._choices.collate)
        elif not layout.default_collate:
            layout = comparisons[0].with_batching(self._choices.is_loader)
        return replace(
            layout,
            unstorable=comparisons[0].unstorable(),
            start_method=comparison.start_method_for(comparisons),
        )

    def _inputs(self, probe: DatasetProbe, layout: DatasetLayout) -> list[Any]:
        """What the first transform gets, for each of the probe's items."""
        if layout.seam:
            return [value_at(item, layout.main) for item in probe.bare(layout.seam.attribute)]
        return [probe.dataset.loader(probe.dataset.samples[index][0]) for _, index in probe.tries]

    def _swapped(self, layout: DatasetLayout) -> DatasetLayout:
        """With ppa's ops in place of the transforms that they match. Raises if one does not."""
        if layout.runs_whole or (layout.seam and len(layout.seam.paths) > 1):
            return layout
        first = self._probes[0]
        images, transforms = self._inputs(first, layout), transforms_of(first.dataset, layout)
        if not isinstance(images[0], Image.Image):
            return layout
        layout = replace(
            layout,
            examples=[tiny_example(value) for value in intermediate_values(transforms, images[0])],
            own_decoder=layout.files and not reads_exif(transforms, images[0]),
        )
        comparison.check_swaps(first, layout, images)
        swapped = DatasetComparison(first, layout)
        swapped.check_items()
        return replace(layout, unstorable=swapped.unstorable())

    def best(self) -> DatasetLayout:
        for probe in self._probes:
            comparison.check_getitems(probe)
        differences, reason = list[str](), ""
        for layout in self._layouts():
            try:
                layout = self._checked(layout)
            except Exception as error:  # whatever went wrong, a plainer layout may not have it
                how = "With its items in fields" if layout.runs_whole else "With it split"
                reason = _reason(error)
                differences.append(f"{how}, ppa differed from the dataset: {reason}.")
                continue
            try:
                layout = self._swapped(layout) if self._choices.swap else layout
            except Exception as error:
                differences.append(
                    f"No transform is swapped, since with ppa's ops {_reason(error)}."
                )
            stateful = self._choices.one_process and any(it.has_state for it in self._probes)
            return replace(layout, differences=tuple(differences), stateful=stateful)
        raise InputError(
            f"ppa can't give what this dataset gives: {reason}. Return tensors, arrays, numbers "
            "and text, in tuples, lists or dicts."
        )
