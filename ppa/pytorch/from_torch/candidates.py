"""The layouts that may give a dataset's items, fastest first. They are yet to be compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch.calls.rerouting import Rerouting
from ppa.pytorch.from_torch.layout import DatasetLayout, ItemLayout, field_names, view_names
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.libraries.monai import is_compose
from ppa.pytorch.from_torch.probe import DatasetProbe, TransformSite
from ppa.pytorch.from_torch.views import ViewLayout, views_of_dataset, views_of_transform
from ppa.pytorch.item_structure import ItemPath, common_paths, structure_of, value_at


def all_equal(values: Sequence[Any]) -> bool:
    others = (it for it in values if it is not values[0])
    return all(DependencyScan(it).digests == DependencyScan(values[0]).digests for it in others)


def _ending_at(paths: Sequence[ItemPath], ends: Sequence[ItemPath]) -> list[ItemPath]:
    """The paths, with each of `ends` in place of all that go on from it."""
    return list(dict.fromkeys(next((e for e in ends if it[: len(e)] == e), it) for it in paths))


@dataclass(frozen=True)
class LayoutCandidates:
    """Proposes layouts for the probed datasets, which a `ConcatDataset` may have several of."""

    probes: Sequence[DatasetProbe]
    has_collate: bool
    basic: bool
    """Whether to propose only what the release that wrote stores of format 1 did."""
    rerouting: Rerouting | None = None
    """What the probes' datasets have been made with."""

    @property
    def _item(self) -> Any:
        return self.probes[0].items[0]

    @property
    def _paths(self) -> list[ItemPath]:
        if self.rerouting and self.rerouting.suspension:  # no variable needs taking apart
            return [(name,) for name in self._item]
        items = [item for probe in self.probes for item in probe.items]
        return common_paths(items, whole_lists=self.has_collate)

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
        structure = structure_of(self._item, in_item)
        rest |= {"views": views, "rerouting": self.rerouting, "basic_swaps": self.basic}
        return DatasetLayout(fields, main, structure, **rest)

    def of_image_folder(self) -> Iterator[DatasetLayout]:
        """Those in which ppa reads an `ImageFolder`'s files itself."""
        first, paths = self.probes[0], [(0,), (1,)]
        if not self.basic and first.dataset.transform:
            views = views_of_transform(first, flatten_transforms(first.dataset.transform), (0,))
            if views and common_paths([self._item[1]]) == [()]:
                yield self._layout([*paths], (0,), Image.Image(), views, files=True)
        if common_paths([self._item]) == paths:
            yield self._layout([*paths], (0,), Image.Image(), files=True)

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

        if not (first := find(self.probes[0])):
            return None
        pairs = zip([first, *map(find, self.probes[1:])], self.probes, strict=True)
        alike = all_equal([(it, it and it[0].transforms(probe.dataset)) for it, probe in pairs])
        return first if alike else None

    def at_transform(self) -> Iterator[DatasetLayout]:
        """The one with a source of untransformed items and a stage for each transform, if any."""
        # MONAI's transforms add keys to a dict, or make a list of it, so it stays one field.
        is_monai = not self.basic and is_compose(getattr(self.probes[0].dataset, "transform", None))
        if not (found := self._common_site(with_views=not self.basic, flattens=not is_monai)):
            return
        first, (site, views), paths = self.probes[0], found, self._paths
        in_fields = paths
        # Each argument is one field if a transform may change its length, as of a list of
        # boxes. A dataset that draws nothing does as well whole, since its items can be stored.
        is_misfit = not views and {*site.field_paths} - {*paths}
        if is_misfit and len(site.result_paths) > 1 and (first.targets_differ or first.draws):
            site, views = self._common_site(False, flattens=False) or found
            in_fields = _ending_at(paths, site.field_paths[1:])
        elif is_misfit and self.rerouting and self.rerouting.suspension:
            site, views = self._common_site(False, flattens=False) or found
        main = site.field_paths[0]
        example = value_at(first.untransformed(site.attribute)[0], main)
        if not self.basic and not views and len(site.field_paths) == 1:
            views = views_of_transform(first, site.transforms(first.dataset), main)
        if views:
            others = [it for it in paths if all(it[: len(at)] != at for at in site.result_paths)]
            yield self._layout([*site.result_paths, *others], main, example, views, site=site)
        elif set(site.field_paths) <= set(in_fields):
            yield self._layout(in_fields, main, example, site=site)
        elif is_monai or (self.rerouting and first.draws):  # one value may become several
            yield self._layout(_ending_at(paths, site.field_paths), main, example, site=site)

    def in_fields(self) -> DatasetLayout:
        """The dataset runs whole, and each value in its items is a field."""
        paths = self._paths
        return self._layout(paths, paths[0], value_at(self._item, paths[0]))

    def in_one_field(self) -> DatasetLayout:
        return self._layout([()], (), self._item, default_collate=True)

    def finishing(self, layout: DatasetLayout) -> DatasetLayout:
        """A layout of suspended items, with the fields of those that these datasets give."""
        whole = self.in_fields()
        return replace(layout, finished=ItemLayout(whole.fields, whole.structure))
