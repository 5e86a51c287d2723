"""Searches for the fastest layout of a dataset that gives what the dataset itself gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from ppa.engine.workers.inline_pool import INLINE
from ppa.errors import Error, InputError
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch import comparison
from ppa.pytorch.from_torch.comparison import DatasetComparison, DatasetMismatchError
from ppa.pytorch.from_torch.layout import (
    DatasetLayout,
    divided_transforms,
    field_names,
    stages_for,
    view_names,
)
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.torch import dataset_parts, merge_parts
from ppa.pytorch.from_torch.libraries.torchvision import is_image_folder
from ppa.pytorch.from_torch.libraries.torchvision_targets import has_targets
from ppa.pytorch.from_torch.mixing import find_mixing
from ppa.pytorch.from_torch.probe import DatasetProbe, TransformSite
from ppa.pytorch.from_torch.stages import intermediate_values, reads_exif, tiny_example
from ppa.pytorch.from_torch.target_comparison import trace_targets
from ppa.pytorch.from_torch.target_stages import TargetStageBuilder
from ppa.pytorch.from_torch.views import ViewLayout, views_of_dataset, views_of_transform
from ppa.pytorch.item_structure import ItemPath, common_paths, structure_of, value_at

FOLDERS_PROBED = 4
"""How many are read, in a concatenation of `ImageFolder`s that all have the same transforms."""


@dataclass(frozen=True)
class FromTorchOptions:
    """The arguments of `from_torch`, and the DataLoader's settings that bear on the layout."""

    swap: bool
    split: bool
    is_loader: bool
    collate: Any
    worker_init: Callable[[], None] | None
    one_process: bool
    """The dataset is not known to be read by several workers today."""
    basic_swaps: bool = False
    swaps_collate: bool = False
    batch_size: int | None = None


def _all_equal(values: Sequence[Any]) -> bool:
    others = (it for it in values if it is not values[0])
    return all(DependencyScan(it).digests == DependencyScan(values[0]).digests for it in others)


def _ending_at(paths: Sequence[ItemPath], ends: Sequence[ItemPath]) -> list[ItemPath]:
    """The paths, with each of `ends` in place of all that go on from it."""
    return list(dict.fromkeys(next((e for e in ends if it[: len(e)] == e), it) for it in paths))


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, DatasetMismatchError | Error) else repr(error)
    return text.splitlines()[0].split(". ")[0].rstrip(".")


class LayoutSearch:
    """Tries ways to divide a dataset into source and stages, fastest first, until items match."""

    def __init__(self, dataset: Any, options: FromTorchOptions, timeout_s: int = 0) -> None:
        """The process is killed if the first read of an item takes over `timeout_s`."""
        self._options, parts = options, merge_parts(dataset_parts(dataset))
        datasets = [dataset for dataset, _ in parts]
        self._has_files = (
            options.split
            and all(map(is_image_folder, datasets))
            and _all_equal([(it.transform, it.target_transform) for it in datasets])
        )
        probed = parts[:FOLDERS_PROBED] if self._has_files else parts
        self._probes = [DatasetProbe(*part, timeout_s=timeout_s) for part in probed]
        self._items = [item for probe in self._probes for item in probe.items]
        self.slowest_s = max(probe.slowest_s for probe in self._probes)

    def _layout(
        self,
        paths: list[ItemPath],
        main: ItemPath,
        example: Any,
        views: ViewLayout | None = None,
        **rest: Any,
    ) -> DatasetLayout:
        fields = in_item = field_names(paths, main, example)
        if views:
            fields = {path: fields[main if path in views.paths else path] for path in paths}
            in_item = {path: name for path, name in fields.items() if path != main}
            in_item |= view_names(views, fields.values())
        return DatasetLayout(
            fields, main, structure_of(self._items[0], in_item), views=views, **rest
        )

    def _common_site(
        self, with_views: bool, flattens: bool = True
    ) -> tuple[TransformSite, ViewLayout | None] | None:
        """Where all the datasets keep equal transforms, and the views of any that call it twice."""

        def find(probe: DatasetProbe) -> tuple[TransformSite, ViewLayout | None] | None:
            if site := probe.find_transform(flattens):
                return site, None
            if with_views and (found := views_of_dataset(probe)):
                return found
            site = probe.find_transform(flattens=False) if flattens and probe.draws else None
            return (site, None) if site else None

        if not (first := find(self._probes[0])):
            return None
        pairs = zip([first, *map(find, self._probes[1:])], self._probes, strict=True)
        alike = _all_equal([(it, it and it[0].transforms(probe.dataset)) for it, probe in pairs])
        return first if alike else None

    def _candidates(self) -> Iterator[DatasetLayout]:
        """Split into source and stages; then whole, with items in fields; then in one field."""
        first, item = self._probes[0], self._items[0]
        paths = common_paths(self._items, whole_lists=self._options.collate is not None)
        splits_views = self._options.split and not self._options.basic_swaps
        if self._has_files and splits_views and first.dataset.transform:
            transforms = flatten_transforms(first.dataset.transform)
            if (views := views_of_transform(first, transforms, (0,))) and common_paths(
                [item[1]]
            ) == [()]:
                yield self._layout([(0,), (1,)], (0,), Image.Image(), views, files=True)
        if self._has_files and common_paths([item]) == [(0,), (1,)]:
            yield self._layout([(0,), (1,)], (0,), Image.Image(), files=True)
        elif self._options.split and (found := self._common_site(splits_views)):
            (site, views), in_fields = found, paths
            # Each argument is one field if a transform may change its length, as of a list of
            # boxes. A dataset that draws nothing does as well whole, since its items can be stored.
            is_misfit = not views and len(site.result_paths) > 1 and {*site.field_paths} - {*paths}
            if is_misfit and (first.targets_differ or first.draws):
                site, views = self._common_site(False, flattens=False) or found
                in_fields = _ending_at(paths, site.field_paths[1:])
            main = site.field_paths[0]
            example = value_at(first.untransformed(site.attribute)[0], main)
            if splits_views and not views and len(site.field_paths) == 1:
                views = views_of_transform(first, site.transforms(first.dataset), main)
            if views:
                others = [
                    it for it in paths if all(it[: len(at)] != at for at in site.result_paths)
                ]
                yield self._layout([*site.result_paths, *others], main, example, views, site=site)
            # Any other transform that makes one value into several can't be a stage on one field.
            elif set(site.field_paths) <= set(in_fields):
                yield self._layout(in_fields, main, example, site=site)
        yield self._layout(paths, paths[0], value_at(item, paths[0]))
        yield self._layout([()], (), item, default_collate=True)

    def _verified(self, layout: DatasetLayout) -> DatasetLayout:
        """The layout, with all that comparing has shown. Raises if it gives other items."""
        if layout.site and len(layout.site.field_paths) > 1:
            probe = self._probes[0]
            is_given = any(probe.untransformed(layout.site.attribute, has_targets))
            layout = replace(layout, has_tv_targets=is_given or has_targets(probe.items))
        comparisons = [DatasetComparison(probe, layout) for probe in self._probes]
        for each in comparisons:
            each.check_items()
            each.check_seeding()
        if collate := self._options.collate:
            comparisons[0].check_collate(collate)
            if self._options.swaps_collate and layout.fields == {
                (0,): layout.fields[layout.main],
                (1,): "label",
            }:
                layout = replace(
                    layout, mixing=find_mixing(collate, self._items, self._options.batch_size)
                )
        elif not layout.default_collate:
            layout = comparisons[0].with_batching(self._options.is_loader)
        if not all(each.picklable for each in comparisons):
            layout = replace(layout, start_method=INLINE)
        try:
            if self._options.swap and (swapped := self._swapped(layout)):
                return swapped
        except Exception as error:
            rejection = f"No transform is swapped, since with ppa's ops {_reason(error)}."
            layout = replace(layout, rejections=(rejection,))
        return replace(layout, unstorable=comparisons[0].unstorable())

    def _swapped(self, layout: DatasetLayout) -> DatasetLayout | None:
        """The layout with ppa's ops, if any can be used. Raises if one differs."""
        probe, site = self._probes[0], layout.site
        if layout.runs_whole:
            return None
        if site and len(site.field_paths) > 1:
            return None if self._options.basic_swaps else self._swapped_with_targets(layout, site)
        dataset, (transforms, of_views) = probe.dataset, divided_transforms(probe.dataset, layout)
        if site:
            images = [value_at(item, layout.main) for item in probe.untransformed(site.attribute)]
        else:
            images = [dataset.loader(dataset.samples[index][0]) for _, index in probe.tries]
        basic = self._options.basic_swaps
        if tiny_example(images[0]) is None or (basic and not isinstance(images[0], Image.Image)):
            return None
        values = intermediate_values(transforms, images[0])
        in_views = [intermediate_values(own, values[-1]) for own in of_views]
        chains = [transforms + own for own in of_views or [[]]]
        layout = replace(
            layout,
            examples=list(map(tiny_example, values)),
            view_examples=[list(map(tiny_example, own)) for own in in_views],
            own_decoder=layout.files and not any(reads_exif(it, images[0]) for it in chains),
            basic_swaps=basic,
        )
        if not layout.files and not stages_for(dataset, layout).swapped:
            return None
        comparison.check_swaps(probe, layout, images)
        swapped = DatasetComparison(probe, layout)
        swapped.check_items()
        return replace(layout, unstorable=swapped.unstorable())

    def _swapped_with_targets(
        self, layout: DatasetLayout, site: TransformSite
    ) -> DatasetLayout | None:
        """The same for transforms that take masks, boxes or keypoints with the image."""
        probe, has_collate = self._probes[0], bool(self._options.collate or layout.default_collate)
        if not (traces := trace_targets(probe, site)):
            return None
        layout = replace(layout, targets=traces.layout(stays_joined=has_collate))
        builder = stages_for(probe.dataset, layout)
        assert isinstance(builder, TargetStageBuilder)
        if not builder.swapped and len(builder.kept) <= len(traces.originals):
            return None  # and it is split no further either
        traces.check(builder.target_swaps)
        swapped = DatasetComparison(probe, layout)
        swapped.check_items()
        swapped.check_seeding()
        return replace(layout, unstorable=swapped.unstorable())

    def best(self) -> DatasetLayout:
        """The fastest layout that gives the dataset's items. Raises `InputError` if none does."""
        for probe in self._probes:
            comparison.check_getitems(probe)
        rejections, reason = list[str](), ""
        for layout in self._candidates():
            try:
                layout = self._verified(layout)
            except Exception as error:  # whatever went wrong, a plainer layout may not have it
                how = "With its items in fields" if layout.runs_whole else "With it split"
                reason = _reason(error)
                rejections.append(f"{how}, ppa differed from the dataset: {reason}.")
                continue
            stateful = self._options.one_process and any(it.has_state for it in self._probes)
            return replace(layout, rejections=(*rejections, *layout.rejections), stateful=stateful)
        raise InputError(
            f"ppa can't give what this dataset gives: {reason}. Return tensors, arrays, numbers "
            "and text, in tuples, lists or dicts."
        )
