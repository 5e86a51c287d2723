"""Running a few items through the engine, and comparing what comes out with the dataset's own."""

import contextlib
import copy
import functools
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from ppa.engine.assembly import Assembler
from ppa.engine.generators import Generators
from ppa.engine.inline import INLINE
from ppa.engine.order import Job
from ppa.engine.plan import Plan
from ppa.engine.steps import Sample, detached
from ppa.engine.supply import Supply
from ppa.errors import BadValueError, InputError
from ppa.loading.adopt.difference import difference
from ppa.loading.adopt.layout import Layout, assemble, chain_of, transforms_of
from ppa.loading.adopt.probe import Probe, seeded
from ppa.loading.adopt.seeding import sets_later_draws
from ppa.loading.adopt.stages import results_of, title
from ppa.loading.structure import batch_of, item_of
from ppa.ops.coerce import coerce
from ppa.ops.table import function_for
from ppa.shards.store import fresh
from ppa.shards.values import flatten, restore
from ppa.spec.image import DecodeAsImageFolder
from ppa.spec.registry import Stage
from ppa.spec.strategy import SOURCE

FEW_ITEMS = 3
"""How many items are followed stage by stage, as through a store's encoding after each."""


class MismatchError(Exception):
    """The engine did not give what the dataset gives. The message says where."""


def _expect_same(ours: Any, theirs: Any, exact: bool) -> None:
    if found := difference(ours, theirs, exact):
        raise MismatchError(found)


def _as_stored(sample: Sample) -> Sample:
    flats = {name: flatten(value) for name, value in sample.items()}
    return {name: detached(restore(flat.copy(), *form)) for name, (flat, *form) in flats.items()}  # type: ignore[arg-type]


class Comparison:
    """One layout, tried on the items of a probe."""

    def __init__(self, probe: Probe, layout: Layout) -> None:
        self._probe, self._layout = probe, layout
        indices = [index for _, index in probe.tries]
        self._pipeline = assemble(data.Subset(probe.dataset, indices), layout)
        self._supply = Supply.from_source(self._pipeline)
        self._assembler = Assembler(self._pipeline, self._supply, collates=False)
        self.picklable = True
        """Whether a worker can send the samples."""

    @functools.cached_property
    def _samples(self) -> list[Sample]:
        """What a worker sends, with the generators seeded once for each item, as for the probe."""
        samples = []
        for row, (seed, _) in enumerate(self._probe.tries):
            with seeded(self._probe.generators, seed):
                ((sample,),) = self._assembler.make(Job(0, np.array([row]))).outputs
            try:
                samples.append(pickle.loads(pickle.dumps(sample)))
            except Exception:
                self.picklable = False
                samples.append(sample)
        return samples

    def _item(self, sample: Sample) -> Any:
        return item_of(sample, self._pipeline.origin)

    def _differs(self, ours: Any, theirs: Any) -> str | None:
        """In values too, unless the dataset does not repeat itself or ppa's ops draw."""
        return self._difference(ours, theirs, exact=self._layout.examples is None)

    def _difference(self, ours: Any, theirs: Any, exact: bool) -> str | None:
        """As `difference`, but never exact for a dataset that does not repeat itself."""
        found = difference(ours, theirs, exact)
        return difference(ours, theirs, exact=False) if found and self._probe.varies else found

    def check_items(self) -> None:
        for sample, theirs in zip(self._samples, self._probe.items, strict=True):
            if found := self._differs(self._item(sample), theirs):
                raise MismatchError(found)

    def check_collate(self, collate: Callable[[list[Any]], Any]) -> None:
        """A collate function may use more of an item than its values, such as its attributes."""
        generators = Generators(collate)
        try:
            with seeded(generators):
                theirs = collate(copy.deepcopy(self._probe.items))
        except Exception:  # it may need batches of its own choosing
            return
        with seeded(generators):
            ours = collate([self._item(sample) for sample in copy.deepcopy(self._samples)])
        _expect_same(ours, theirs, exact=False)

    def with_batching(self, is_loader: bool) -> Layout:
        """The layout, with who makes the batches: the engine, if they are as torch's."""
        try:
            theirs = data.default_collate(self._probe.items)
        except Exception:  # a DataLoader then fails too, unless its own batches do fit together
            return replace(self._layout, default_collate=is_loader, pads=not is_loader)
        with contextlib.suppress(Exception):
            ours = batch_of(self._assembler.collate(self._samples), self._pipeline.origin)
            if not self._differs(ours, theirs):
                return self._layout
        return replace(self._layout, default_collate=True)

    def _run(self, sample: Sample, start: int, stop: int | None = None) -> Sample:
        plan = Plan(self._pipeline, start, stop)
        drawn = plan.draw(0, 0, np.zeros(1, np.uint64))
        ((_, made),) = plan.run(sample, drawn, 0, Counter())
        return made

    @functools.cached_property
    def _inputs(self) -> list[Sample]:
        """What the first stage gets, for a few of the items."""
        rows = np.unique(np.linspace(0, len(self._supply) - 1, FEW_ITEMS).astype(int))
        columns = self._supply.parts[0].feed.request(rows).read(slice(None), fresh)
        samples = (self._supply.sample(columns, *it, with_label=True) for it in enumerate(rows))
        return [{name: detached(value) for name, value in it.items()} for it in samples]

    def check_seeding(self) -> None:
        def stage(number: int, sample: Sample) -> Sample:
            return self._run(copy.deepcopy(sample), number, number + 1)

        start, generators = self._pipeline.start, self._probe.generators
        stages = [functools.partial(stage, n) for n in range(start, len(self._pipeline.stages))]
        for sample in self._inputs if len(stages) > 1 else ():
            if sets_later_draws(stages, sample, generators, starts_with_dataset=start < 0):
                raise MismatchError("its code may seed what a later transform draws")

    def _after(self, given: Sample, done: int) -> Sample:
        with seeded(self._probe.generators):
            return self._run(copy.deepcopy(given), self._pipeline.start, done)

    def _lost_by_storing(self, given: Sample, other: Sample, done: int) -> str | None:
        """What changes in the item if the sample is stored after `done` stages."""
        sample = self._after(given, done)
        try:
            stored = _as_stored(sample)
        except BadValueError:  # inspection names such values
            return None
        with seeded(self._probe.generators):
            theirs = self._item(self._run(copy.deepcopy(sample), done))
        self._after(other, done)  # so that what those stages leave for later ones is not its own
        try:
            with seeded(self._probe.generators):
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
    draws = np.full(stage.draws, 0.5)
    return np.asarray(function_for(stage)(stage, coerce(value, stage.accepts), draws))


def _as_array(value: Any) -> np.ndarray:
    """An image as ppa's ops hold it: pixels with channels last, and floats with them first."""
    if isinstance(value, Image.Image):
        return np.atleast_3d(np.asarray(value))
    return np.asarray(value.permute(1, 2, 0) if value.dtype == torch.uint8 else value)


def check_swaps(probe: Probe, layout: Layout, images: Sequence[Any]) -> None:
    """Each op that stands in for a transform must give its shape, and if fixed, its values."""
    transforms = transforms_of(probe.dataset, layout)
    swaps = chain_of(probe.dataset, layout).swaps
    for (_, index), image in zip(probe.tries, images, strict=True):
        if layout.own_decoder:
            with open(probe.dataset.samples[index][0], "rb") as file:
                if not np.array_equal(_run_op(DecodeAsImageFolder(), file.read()), image):
                    raise MismatchError(f"{file.name} was decoded to other values")
        values = results_of(transforms, image) if swaps else []
        for stage, first, end in swaps:
            ours, theirs = _run_op(stage, _as_array(values[first])), _as_array(values[end])
            tolerance = 1 if theirs.dtype == np.uint8 else 1e-4 * max(1, np.abs(theirs).max())
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not (
                stage.declared_random or np.abs(ours - theirs.astype(np.float32)).max() <= tolerance
            ):
                raise MismatchError(f"{title(transforms[first])} gave other values")


def check_getitems(probe: Probe) -> None:
    """A DataLoader calls `__getitems__` if there is one, so it must agree with `__getitem__`."""
    if not getattr(probe.dataset, "__getitems__", None):
        return
    indices = [index for _, index in probe.tries]
    with seeded(probe.generators):
        before = probe.generators.snapshot()
        together = probe.dataset.__getitems__(indices)
        fixed = not probe.generators.drawn_from(before)
    together = list(together) if isinstance(together, tuple) else together
    if found := difference(together, probe.items, exact=fixed and not probe.varies):
        raise InputError(
            f"the dataset's __getitems__ does not give a list of what its __getitem__ gives "
            f"({found.replace('item', 'its result', 1)}), and ppa reads one item at a time. "
            "Move what depends on the batch into the collate function."
        )


def start_method_for(comparisons: Sequence[Comparison]) -> str | None:
    return None if all(comparison.picklable for comparison in comparisons) else INLINE
