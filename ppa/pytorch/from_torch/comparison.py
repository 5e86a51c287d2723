"""Runs a few items through the engine, and compares what comes out with the dataset's own."""

import contextlib
import copy
import functools
import operator
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from ppa.engine.compile import compile_plan
from ppa.engine.engine import Engine, EngineOptions
from ppa.engine.random_generators import RandomGenerators
from ppa.engine.sample_index import SampleIndex
from ppa.engine.sampler import BatchTask
from ppa.engine.steps import Sample, copy_if_view
from ppa.errors import BadValueError, InputError
from ppa.pipeline.definitions import Stage
from ppa.pipeline.fields import coerce
from ppa.pipeline.kinds import Choice, Map
from ppa.pipeline.strategy import SOURCE
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.encoded_items import EncodedItems
from ppa.pytorch.from_torch.layout import (
    DatasetLayout,
    make_pipeline,
    stages_for,
    untransformed_items,
)
from ppa.pytorch.from_torch.probe import DatasetProbe, temporary_seed
from ppa.pytorch.from_torch.seeding import seeds_later_stage
from ppa.pytorch.from_torch.stages import intermediate_values, transform_name
from ppa.pytorch.item_structure import to_item, to_torch_batch
from ppa.store.values import deserialize_value, serialize_value

FEW_ITEMS = 3
"""How many items are followed stage by stage, as through a store's encoding after each."""


class DatasetMismatchError(Exception):
    """The engine did not give what the dataset gives. The message says where."""


def _as_stored(sample: Sample) -> Sample:
    flats = {name: serialize_value(value) for name, value in sample.items()}
    restored = {name: deserialize_value(it[0].copy(), *it[1:]) for name, it in flats.items()}
    return {name: copy_if_view(value) for name, value in restored.items()}


class DatasetComparison:
    """Checks that a pipeline converted from a torch dataset gives the same items as the dataset."""

    def __init__(self, probe: DatasetProbe, layout: DatasetLayout) -> None:
        self._probe, self._layout = probe, layout
        indices = [index for _, index in probe.tries]
        self._pipeline = make_pipeline(
            data.Subset(probe.dataset, indices), replace(layout, mixing=None)
        )
        self._sample_index = SampleIndex.from_source(self._pipeline)
        self._engine = Engine(self._pipeline, self._sample_index, EngineOptions(collates=False))
        # ppa's ops draw in their own way.
        self._exact = layout.examples is None and layout.targets is None
        self.picklable = True
        """Whether a worker can send the samples."""

    @functools.cached_property
    def _samples(self) -> list[Sample]:
        """What a worker sends, with the generators seeded once for each item, as for the probe."""
        samples = []
        for row, (seed, _) in enumerate(self._probe.tries):
            with temporary_seed(self._probe.generators, seed):
                (((_, sample),),) = self._engine.load(BatchTask(0, np.array([row]))).outputs
            try:
                samples.append(pickle.loads(pickle.dumps(sample)))
            except Exception:
                self.picklable = False
                samples.append(sample)
        return samples

    def _item(self, sample: Sample) -> Any:
        return to_item(sample, self._pipeline.origin)

    def _difference(self, ours: Any, theirs: Any, exact: bool) -> str | None:
        """As `first_difference`, but never exact for a dataset that does not repeat itself."""
        found = first_difference(ours, theirs, exact)
        return first_difference(ours, theirs, False) if found and self._probe.varies else found

    def check_items(self) -> None:
        for sample, theirs in zip(self._samples, self._probe.items, strict=True):
            if found := self._difference(self._item(sample), theirs, self._exact):
                raise DatasetMismatchError(found)

    def check_collate(self, collate: Callable[[list[Any]], Any]) -> None:
        """A collate function may use more of an item than its values, such as its attributes."""
        generators = RandomGenerators(collate)
        try:
            with temporary_seed(generators):
                theirs = collate(copy.deepcopy(self._probe.items))
        except Exception:  # it may need batches of its own choosing
            return
        with temporary_seed(generators):
            ours = collate([self._item(sample) for sample in copy.deepcopy(self._samples)])
        if found := first_difference(ours, theirs, exact=False):
            raise DatasetMismatchError(found)

    def with_batching(self, is_loader: bool) -> DatasetLayout:
        """The layout, with who makes the batches: the engine, if they are as torch's."""
        try:
            theirs = data.default_collate(self._probe.items)
        except Exception:  # a DataLoader then fails too, unless its own batches do fit together
            return replace(self._layout, default_collate=is_loader, pads=not is_loader)
        with contextlib.suppress(Exception):
            fields = self._engine.batcher.collate(self._samples)
            ours = to_torch_batch(fields, self._pipeline.origin)
            if not self._difference(ours, theirs, self._exact):
                return self._layout
        return replace(self._layout, default_collate=True)

    def _run(self, sample: Sample, start: int, stop: int | None = None) -> Sample:
        plan = compile_plan(self._pipeline, start, stop)
        drawn = plan.draw(0, 0, np.zeros(1, np.uint64))
        ((_, made),) = plan.run(sample, drawn, 0, Counter())
        return made

    @functools.cached_property
    def _inputs(self) -> list[Sample]:
        """What the first stage gets, for a few of the items."""
        rows = np.unique(np.linspace(0, len(self._sample_index) - 1, FEW_ITEMS).astype(int))
        samples = self._sample_index.read_samples(rows, with_label=True)
        return [{name: copy_if_view(value) for name, value in it.items()} for it in samples]

    def check_seeding(self) -> None:
        def stage(number: int, sample: Sample) -> Sample:
            return self._run(copy.deepcopy(sample), number, number + 1)

        start, generators = self._pipeline.start, self._probe.generators
        stages = [functools.partial(stage, n) for n in range(start, len(self._pipeline.stages))]
        for sample in self._inputs if len(stages) > 1 else ():
            if seeds_later_stage(stages, sample, generators, starts_with_dataset=start < 0):
                raise DatasetMismatchError("its code may seed what a later transform draws")

    def _after(self, given: Sample, done: int) -> Sample:
        with temporary_seed(self._probe.generators):
            return self._run(copy.deepcopy(given), self._pipeline.start, done)

    def _lost_by_storing(self, given: Sample, other: Sample, done: int) -> str | None:
        """What changes in the item if the sample is stored after `done` stages."""
        sample = self._after(given, done)
        try:
            stored = _as_stored(sample)
        except BadValueError:  # inspection names such values
            return None
        with temporary_seed(self._probe.generators):
            theirs = self._item(self._run(copy.deepcopy(sample), done))
        self._after(other, done)  # so that what those stages leave for later ones is not its own
        try:
            with temporary_seed(self._probe.generators):
                ours = self._item(self._run(stored, done))
        except Exception as error:
            return str(error)
        return self._difference(ours, theirs, exact=True)

    def unstorable(self) -> dict[str, str]:
        """By stage, why its output can't be stored: the later stages would give something else."""
        names, found = [SOURCE, *(stage.name for stage in self._pipeline.stages)], {}
        for place, given in enumerate(self._inputs):
            for done, name in enumerate(names):
                if lost := self._lost_by_storing(given, self._inputs[place - 1], done):
                    found[name] = f"a store would change the result ({lost})"
        return found


def _run_op(stage: Stage, value: Any) -> np.ndarray:
    assert isinstance(stage, Map)
    draws = np.full(stage.draws, 0.5)
    return np.asarray(stage.apply(coerce(value, stage.accepts), draws))


def as_ops_array(value: Any) -> np.ndarray:
    """An image as ppa's ops hold it: pixels with channels last, and floats with them first."""
    if isinstance(value, Image.Image):
        return np.atleast_3d(np.asarray(value))
    if isinstance(value, np.ndarray):
        return value
    return np.asarray(value.permute(1, 2, 0) if value.dtype == torch.uint8 else value)


def op_matches(op: Stage, given: Any, result: Any) -> bool:
    """Whether the op gives the result's dtype, and what of its shape and values is not random."""
    if isinstance(op, Choice) or getattr(op, "expand", False):
        return True
    ours, theirs = _run_op(op, as_ops_array(given)), as_ops_array(result)
    tolerance = 1 if theirs.dtype == np.uint8 else 1e-4 * max(1, np.abs(theirs).max())
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    return op.declared_random or bool(np.abs(ours - theirs.astype(np.float32)).max() <= tolerance)


def _encoded_image(dataset: Any, index: int, layout: DatasetLayout) -> bytes:
    if layout.decoding is None:
        return Path(dataset.samples[index][0]).read_bytes()
    items = untransformed_items([(dataset, np.array([index]))], layout)
    data: bytes = EncodedItems(items, layout.decoding)[0][layout.fields[layout.main]]
    return data


def check_swaps(probe: DatasetProbe, layout: DatasetLayout, images: Sequence[Any]) -> None:
    """Each op that stands in for a transform must give its shape, and if fixed, its values."""
    swaps = stages_for(probe.dataset, layout).swaps
    for (_, index), image in zip(probe.tries, images, strict=True):
        if layout.own_decoder and layout.main_decoder:
            data = _encoded_image(probe.dataset, index, layout)
            if not np.array_equal(_run_op(layout.main_decoder, data), image):
                raise DatasetMismatchError(f"item {index} was decoded to other values")
        traced: list[Any] = []
        values = [image]
        for op, before, replaced in swaps:
            # Within one view, each swap follows the last, so only the new transforms are run.
            chain = [*before, *replaced]
            if len(traced) > len(before) or any(map(operator.is_not, traced, chain)):
                traced, values = [], [image]
            values += intermediate_values(chain[len(traced) :], values[-1])[1:]
            traced = chain
            if not op_matches(op, values[len(before)], values[-1]):
                raise DatasetMismatchError(f"{transform_name(replaced[0])} gave other values")


def check_getitems(probe: DatasetProbe) -> None:
    """A DataLoader calls `__getitems__` if there is one, so it must agree with `__getitem__`."""
    if not getattr(probe.dataset, "__getitems__", None):
        return
    indices = [index for _, index in probe.tries]
    with temporary_seed(probe.generators):
        before = probe.generators.snapshot()
        together = probe.dataset.__getitems__(indices)
        fixed = not probe.generators.drawn_from(before)
    together = list(together) if isinstance(together, tuple) else together
    if found := first_difference(together, probe.items, exact=fixed and not probe.varies):
        raise InputError(
            f"the dataset's __getitems__ does not give a list of what its __getitem__ gives "
            f"({found.replace('item', 'its result', 1)}), and ppa reads one item at a time. "
            "Move what depends on the batch into the collate function."
        )
