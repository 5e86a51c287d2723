"""Searches for the fastest layout of a dataset that gives what the dataset itself gives."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ppa.engine.workers.inline_pool import INLINE
from ppa.errors import Error, InputError
from ppa.pytorch.from_torch import comparison
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.from_torch.calls.attribute_use import adjusts_its_transforms
from ppa.pytorch.from_torch.calls.rerouting import (
    ItemFinisher,
    Rerouted,
    Rerouting,
    find_reroutings,
)
from ppa.pytorch.from_torch.candidates import LayoutCandidates, all_equal
from ppa.pytorch.from_torch.comparison import DatasetComparison, DatasetMismatchError
from ppa.pytorch.from_torch.encoded_items import find_deferred_decoding
from ppa.pytorch.from_torch.layout import (
    DatasetLayout,
    divided_transforms,
    stages_for,
    untransformed_items,
)
from ppa.pytorch.from_torch.libraries.monai import is_compose
from ppa.pytorch.from_torch.libraries.torch import dataset_parts, merge_parts
from ppa.pytorch.from_torch.libraries.torchvision import is_image_folder
from ppa.pytorch.from_torch.libraries.torchvision_targets import has_targets
from ppa.pytorch.from_torch.mixing import find_mixing
from ppa.pytorch.from_torch.probe import PROBED_ITEMS, DatasetProbe, with_transform
from ppa.pytorch.from_torch.stages import intermediate_values, reads_exif, tiny_example
from ppa.pytorch.from_torch.target_comparison import trace_targets
from ppa.pytorch.from_torch.target_stages import TargetLayout, TargetStageBuilder
from ppa.pytorch.item_structure import common_paths, value_at

FOLDERS_PROBED = 4
"""How many are read, in a concatenation of `ImageFolder`s that all have the same transforms."""
VOLUMES_PROBED = 4
"""How many items of MONAI's are read, each of which may take seconds."""
_MAX_REROUTINGS = 6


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


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, DatasetMismatchError | Error) else repr(error)
    return text.splitlines()[0].split(". ")[0].rstrip(".")


class Proposal(NamedTuple):
    """A layout, with the probes of the datasets that it describes: the user's, or `Rerouted`."""

    layout: DatasetLayout
    probes: Sequence[DatasetProbe]

    @property
    def has_random_source(self) -> bool:
        probe, site = self.probes[0], self.layout.site
        assert site is not None
        return probe.draws_in(with_transform(probe.dataset, site.attribute, unchanged))


class LayoutSearch:
    """Tries ways to divide a dataset into source and stages, fastest first, until items match."""

    def __init__(self, dataset: Any, options: FromTorchOptions, timeout_s: int = 0) -> None:
        """The process is killed if the first read of an item takes over `timeout_s`."""
        self._options, parts = options, merge_parts(dataset_parts(dataset))
        datasets = [dataset for dataset, _ in parts]
        self._has_files = (
            options.split
            and all(map(is_image_folder, datasets))
            and all_equal([(it.transform, it.target_transform) for it in datasets])
        )
        probed = parts[:FOLDERS_PROBED] if self._has_files else parts
        has_volumes = is_compose(getattr(datasets[0], "transform", None))
        count = VOLUMES_PROBED if has_volumes else PROBED_ITEMS
        self._probes = [DatasetProbe(*part, count, timeout_s) for part in probed]
        self._indices = [indices for _, indices in probed]
        self._items = [item for probe in self._probes for item in probe.items]
        self.slowest_s = max(probe.slowest_s for probe in self._probes)

    def _candidates_for(
        self, probes: Sequence[DatasetProbe], how: Rerouting | None
    ) -> LayoutCandidates:
        return LayoutCandidates(probes, bool(self._options.collate), self._options.basic_swaps, how)

    def _rerouted(self) -> Iterator[Proposal]:
        """The layouts that watching the dataset's calls leads to."""
        own = self._candidates_for(self._probes, None)
        for rerouting in itertools.islice(find_reroutings(self._probes[0]), _MAX_REROUTINGS):
            suspends, layouts = bool(rerouting.suspension), []
            with contextlib.suppress(Exception):  # it may suit only the first of several datasets
                probes = [
                    it.of_stand_in(Rerouted(it.dataset, rerouting), suspends) for it in self._probes
                ]
                if all_equal([ItemFinisher.of(it.dataset, rerouting) for it in self._probes]):
                    layouts = list(self._candidates_for(probes, rerouting).at_transform())
            for layout in layouts:
                yield Proposal(own.finishing(layout) if suspends else layout, probes)

    def _at_transforms(self) -> Iterator[Proposal]:
        """The layouts with transforms as stages. First come any whose source can be stored."""
        layouts = self._candidates_for(self._probes, None).at_transform()
        direct = [Proposal(layout, self._probes) for layout in layouts]
        if self._options.basic_swaps:
            yield from direct
            return
        if any(adjusts_its_transforms(probe.dataset) for probe in self._probes):
            return
        later = list[Proposal]()
        for proposal in itertools.chain(direct, self._rerouted()):
            if proposal.has_random_source:
                later.append(proposal)
            else:
                yield proposal
        yield from later

    def _undecoded(self, proposal: Proposal) -> Iterator[Proposal]:
        """The layout with a source that leaves images encoded, if it can; and then as it is."""
        layout, probes = proposal
        if not self._options.basic_swaps:
            datasets = [probe.dataset for probe in probes]
            items = untransformed_items(list(zip(datasets, self._indices, strict=True)), layout)
            tried = [
                start + int(np.flatnonzero(indices == index)[0])
                for start, indices, probe in zip(items.starts, self._indices, probes, strict=False)
                for _, index in probe.tries
            ]
            decoding = find_deferred_decoding(items, tried, probes[0].generators)
            if decoding and layout.fields[layout.main] in decoding.decoders:
                yield Proposal(replace(layout, decoding=decoding), probes)
        yield proposal

    def _proposals(self) -> Iterator[Proposal]:
        """Split into source and stages; then whole, with items in fields; then in one field."""
        own = self._candidates_for(self._probes, None)
        if self._has_files:
            yield from (Proposal(layout, self._probes) for layout in own.of_image_folder())
        is_pair = common_paths(self._items[:1]) == [(0,), (1,)]
        if self._options.split and not (self._has_files and is_pair):
            for proposal in self._at_transforms():
                yield from self._undecoded(proposal)
        yield Proposal(own.in_fields(), self._probes)
        yield Proposal(own.in_one_field(), self._probes)

    def _verified(self, layout: DatasetLayout, probe: DatasetProbe) -> DatasetLayout:
        """The layout, with all that comparing has shown. Raises if it gives other items."""
        if layout.site and len(layout.site.field_paths) > 1:
            is_given = any(probe.untransformed(layout.site.attribute, has_targets))
            layout = replace(layout, has_tv_targets=is_given or has_targets(probe.items))
        comparisons = [DatasetComparison(it, layout) for it in self._probes]
        for each in comparisons:
            each.check_items()
            each.check_seeding()
        if collate := self._options.collate:
            comparisons[0].check_collate(collate)
            is_labelled_image = layout.fields == {(0,): layout.fields[layout.main], (1,): "label"}
            if self._options.swaps_collate and is_labelled_image:
                mixing = find_mixing(collate, self._items, self._options.batch_size)
                layout = replace(layout, mixing=mixing)
        elif not layout.default_collate:
            layout = comparisons[0].with_batching(self._options.is_loader)
        if not all(each.picklable for each in comparisons):
            layout = replace(layout, start_method=INLINE)
        try:
            if self._options.swap and (swapped := self._swapped(layout, probe)):
                return swapped
        except Exception as error:
            rejection = f"No transform is swapped, since with ppa's ops {_reason(error)}."
            layout = replace(layout, rejections=(rejection,))
        return replace(layout, unstorable=comparisons[0].unstorable())

    def _swapped(self, layout: DatasetLayout, probe: DatasetProbe) -> DatasetLayout | None:
        """The layout with ppa's ops, if any can be used. Raises if one differs."""
        site = layout.site
        if layout.runs_whole:
            return None
        if site and len(site.field_paths) > 1:
            return None if self._options.basic_swaps else self._swapped_with_targets(layout, probe)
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
            own_decoder=bool(layout.main_decoder)
            and not any(reads_exif(it, images[0]) for it in chains),
        )
        if not layout.files and not stages_for(dataset, layout).swapped:
            return None
        comparison.check_swaps(probe, layout, images)
        swapped = DatasetComparison(self._probes[0], layout)
        swapped.check_items()
        return replace(layout, unstorable=swapped.unstorable())

    def _swapped_with_targets(
        self, layout: DatasetLayout, probe: DatasetProbe
    ) -> DatasetLayout | None:
        """The same for transforms that take masks, boxes or keypoints with the image."""
        assert layout.site is not None
        if not (traces := trace_targets(probe, layout.site)):
            return None
        targets = traces.layout(bool(self._options.collate or layout.default_collate))
        if layout.finished:  # whose code takes joined fields too, but no dtype that is left narrow
            *examples, last = targets.examples
            targets = TargetLayout([*examples, last._replace(dtype=None)], stays_joined=True)
        layout = replace(layout, targets=targets)
        builder = stages_for(probe.dataset, layout)
        assert isinstance(builder, TargetStageBuilder)
        if not builder.swapped and len(builder.kept) <= len(traces.originals):
            return None  # and it is split no further either
        traces.check(builder.target_swaps)
        swapped = DatasetComparison(self._probes[0], layout)
        swapped.check_items()
        swapped.check_seeding()
        return replace(layout, unstorable=swapped.unstorable())

    def best(self) -> DatasetLayout:
        """The fastest layout that gives the dataset's items. Raises `InputError` if none does."""
        for probe in self._probes:
            comparison.check_getitems(probe)
        rejections, reason = dict[str, str](), ""
        for layout, probes in self._proposals():
            try:
                layout = self._verified(layout, probes[0])
            except Exception as error:  # whatever went wrong, a plainer layout may not have it
                how = "With its items in fields" if layout.runs_whole else "With it split"
                reason = _reason(error)
                rejections.setdefault(how, f"{how}, ppa differed from the dataset: {reason}.")
                continue
            stateful = self._options.one_process and any(it.has_state for it in self._probes)
            told = rejections.values() if layout.runs_whole else ()
            return replace(layout, rejections=(*told, *layout.rejections), stateful=stateful)
        raise InputError(
            f"ppa can't give what this dataset gives: {reason}. Return tensors, arrays, numbers "
            "and text, in tuples, lists or dicts."
        )
