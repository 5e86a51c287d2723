"""Makes the source and the stages of a divided stream, from what was observed of its steps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ppa.ops.image_decoding import DecodeAsImageFolder
from ppa.pipeline.definitions import Stage
from ppa.pipeline.python import Python
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.from_torch.stages import (
    StageListBuilder,
    TransformChain,
    transform_name,
    unique_name,
)
from ppa.pytorch.from_torch.streams.observe import Observation, SampleOutline
from ppa.pytorch.from_torch.streams.reader import ItemForm, OnFields
from ppa.pytorch.from_torch.streams.steps import SampleStep
from ppa.pytorch.item_structure import ItemField

WHOLE = ItemForm(None, (), ("sample",))


@dataclass(frozen=True)
class SwappedChain:
    """The steps on one image among which ppa's ops stand in for transforms."""

    places: tuple[int, ...]
    examples: tuple[Any, ...]
    """A `tiny_example` of each transform's input, and of the result."""
    own_decoder: bool
    """ppa decodes in place of the first step, which then has no example."""

    def builder(self, steps: Sequence[SampleStep]) -> StageListBuilder:
        builder = StageListBuilder(self.own_decoder)
        if self.own_decoder:
            builder.add(DecodeAsImageFolder())
        transforms = [steps[place].call for place in self.places[self.own_decoder :]]
        builder.add_swapping(TransformChain(transforms, self.examples))
        builder.restore_type(self.examples[-1])
        return builder


def _form_of(outline: SampleOutline, image_key: Any = None) -> ItemForm:
    if outline.kind is None:
        return WHOLE
    names = list[str]()
    for key, kind in zip(outline.keys, outline.classes, strict=True):
        name = key if isinstance(key, str) and key.isidentifier() else f"value_{len(names)}"
        if outline.kind is not dict and key < 2:
            is_image = key == image_key or kind is Image.Image
            name = "image" if is_image and "image" not in names else ("input", "label")[key]
        while name in names or name == "index":
            name += "_"
        names.append(name)
    return ItemForm(outline.kind, outline.keys, tuple(names))


class StreamAssembly:
    """The steps of a stream, shared out between its source and a pipeline's stages."""

    def __init__(
        self,
        steps: Sequence[SampleStep],
        seen: Observation,
        chain: SwappedChain | None,
        whole: bool,
    ) -> None:
        """With `whole`, a sample stays in one field."""
        self._steps, self._seen, self._chain, self._whole = steps, seen, chain, whole
        self.stages: list[Stage] = []
        self.swapped: list[str] = []
        self.kept: list[str] = []
        fixed = steps[: seen.fixed]
        self.in_source = tuple(itertools.takewhile(lambda it: it.is_cheap or it.is_filter, fixed))
        first = len(self.in_source)
        self._gated = max((n + 1 for n in seen.dropping if n < seen.fixed), default=0)
        self.gate = tuple(steps[first : self._gated])
        places = [n for n in range(first, len(steps)) if n >= self._gated or not steps[n].is_filter]
        runs = [
            (on_values, list(run))
            for on_values, run in itertools.groupby(places, key=self._is_on_value)
        ]
        self.source_form = self.form = self._form_before(places[0] if places else len(steps))
        self.field = self.form.names[0]
        for on_values, run in runs:
            if on_values:
                self._add_value_steps(run)
                continue
            for place in run:
                following = next((n for n in places if n > place), len(steps))
                self._add_sample_step(place, self._form_before(following))

    def _is_on_value(self, place: int) -> bool:
        return self._steps[place].key is not None and self._seen.outlines[place].kind is not None

    def _form_before(self, place: int) -> ItemForm:
        """Values get fields only where that is needed, since samples may differ in their keys."""
        is_last = place == len(self._steps)
        if self._whole or not (is_last or self._is_on_value(place)):
            return WHOLE
        decodes = not is_last and self._steps[place].name == "decode_image"
        return _form_of(self._seen.outlines[place], self._steps[place].key if decodes else None)

    def _add(self, stage: Stage, **changes: Any) -> None:
        name = unique_name(stage.name, self.stages)
        self.stages.append(stage.model_copy(update={"name": name, **changes}))

    def _add_sample_step(self, place: int, made: ItemForm) -> None:
        step, classes = self._steps[place], self._seen.outlines[place].classes
        tensors = [(n, it) for n, it in enumerate(classes) if issubclass(it, torch.Tensor)]
        restored = tuple(tensors) if self.swapped and self.form.kind else ()
        strict = step.call if step.key is None else SampleStep(step.call, "", step.key)
        call = OnFields(strict, self.form, made, restored)
        drops = place >= self._gated and place in self._seen.dropping and not step.handler
        name = step.name or transform_name(step.call)
        stage = Python(
            call.each if drops else call,
            name=name.strip("_") or "step",
            kind="expand" if drops else "map",
            fields=self.form.names,
        )
        self._add(stage)
        self.kept.append(self.stages[-1].name)
        self.form = made

    def _add_value_steps(self, run: list[int]) -> None:
        names, chain = dict(zip(self.form.keys, self.form.names, strict=True)), self._chain
        swaps = chain.places if chain and chain.places[0] in run else ()
        before = len(self.stages)
        # The other values' steps go first, so that the image's can be fused with the batch.
        for place in (it for it in run if it not in swaps):
            step = self._steps[place]
            name = step.name or transform_name(step.call)
            self._add(Python(step.call, name=name.strip("_") or "step"), field=names[step.key])
            self.kept.append(self.stages[-1].name)
        if not (chain and swaps):
            return
        builder, field = chain.builder(self._steps), names[self._steps[swaps[0]].key]
        if (returns := builder.source_returns) and self.stages and len(self.stages) == before:
            self.stages[-1] = self.stages[-1].model_copy(
                update={"field": field, "returns": returns}
            )
        elif returns:
            self._add(Python(unchanged, name="pixels", returns=returns), field=field)
        for stage in builder.stages:
            self._add(stage, field=field)
        self.swapped, self.kept = builder.swapped, self.kept + builder.kept
        self.field = field if field in self.source_form.names else self.field

    @property
    def structure(self) -> Any:
        """The last sample's containers, with a field's name for each value."""
        classes = self._seen.outlines[-1].classes if self.form.kind else (object,)
        return self.form.join(map(ItemField, self.form.names, classes))
