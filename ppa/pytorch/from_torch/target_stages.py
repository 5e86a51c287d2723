"""Turns transforms of an image and its target into stages: ppa's ops where they match.

Stores' fingerprints hold the names of the callables here, and of their fields.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ppa.ops.composite import Maybe
from ppa.ops.mask import Mask
from ppa.pipeline.definitions import Stage
from ppa.pipeline.kinds import Composite, GeometricMap
from ppa.pipeline.python import Python
from ppa.pytorch.from_torch import libraries
from ppa.pytorch.from_torch.adapters import unchanged
from ppa.pytorch.from_torch.difference import comparable_type
from ppa.pytorch.from_torch.joint_calls import JointCall, JointStep, OriginalTransform, ToPixels
from ppa.pytorch.from_torch.libraries import albumentations_targets, torchvision_targets
from ppa.pytorch.from_torch.libraries.swaps import NoMatchError, TransformSwap, require
from ppa.pytorch.from_torch.probe import TransformSite
from ppa.pytorch.from_torch.stages import StageListBuilder, pixel_mode, transform_name
from ppa.pytorch.from_torch.targets import (
    Target,
    TargetCall,
    TargetEffects,
    TargetOp,
    TargetRules,
)


class TargetExample(NamedTuple):
    """What decides the swaps at one place among the transforms, as all probed items have it."""

    image: Any
    """A `tiny_example`. None if the images differ in class or mode."""
    contents: frozenset[str] | None
    """As `TargetRules.contents`."""
    dtype: str | None
    """The target's, if that is one tensor."""


class TargetLayout(NamedTuple):
    """The part of a dataset's layout that swaps the transforms of an image and its target."""

    examples: Sequence[TargetExample]
    """Before each transform, and after the last."""
    stays_joined: bool
    """Whether several values may leave the engine as one field, for a collate function."""


class TargetSwap(NamedTuple):
    """The op that stands for some transforms, and what each of those does to the target."""

    place: int
    op: Stage | None
    effects: Sequence[TargetEffects]
    members: Sequence[tuple[Any, "TargetSwap"]] = ()
    """If the transform runs others in turn: each of those, with its own swap."""

    @property
    def geometric(self) -> GeometricMap | None:
        """The op, if it moves the image, without the chance that it may run with."""
        op = self.op.stages[0] if isinstance(self.op, Maybe) else self.op
        return op if isinstance(op, GeometricMap) and not self.members else None

    @property
    def moves(self) -> bool:
        return self.op is not None and _moves(self.op)


def rules_and_transforms(dataset: Any, site: TransformSite) -> tuple[TargetRules, list[Any]] | None:
    """The rules of the library that a dataset's transform is from, and its single transforms."""
    if site.keywords:
        transform = getattr(dataset, site.attribute)
        return albumentations_targets.split(transform, site.keywords, site.nested)
    return torchvision_targets.TorchvisionRules(len(site.field_paths) > 2), site.transforms(dataset)


def _as_fields(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _as_narrow_array(dtype: str, mask: torch.Tensor) -> np.ndarray:
    """A mask as an array, left narrow if it can be widened to `dtype` as it is batched."""
    array = mask.numpy()
    return array if np.can_cast(array.dtype, dtype) else array.astype(dtype)


def _moves(stage: Stage) -> bool:
    inner = stage.stages if isinstance(stage, Composite) else ()
    return isinstance(stage, GeometricMap) or any(map(_moves, inner))


class TargetStageBuilder(StageListBuilder):
    """The stages of transforms that take an image, in the first of `names`, and other values."""

    def __init__(
        self, dataset: Any, site: TransformSite, names: Sequence[str], layout: TargetLayout
    ) -> None:
        super().__init__()
        found = rules_and_transforms(dataset, site)
        assert found is not None
        self._rules, self._transforms = found
        self._examples, (self._image_field, *others) = layout.examples, names
        self.target_field = others[0] if len(others) == 1 else "+".join(others)
        self.joined = others if len(others) > 1 and layout.stays_joined else []
        """The item's fields that leave the engine as a tuple in `target_field`."""
        self.target_swaps: list[TargetSwap] = []
        self._kept: list[str] = []
        self._unpacked: Sequence[str] | None = names
        self._type = Target(image=self._image_field, rules=self._rules)
        self._declared_at: int | None = None
        self._has_fill = False
        self._add_transforms()
        self._unpack(others)
        self.restore_type(self._examples[-1].image)

    @property
    def kept(self) -> list[str]:
        return self._kept

    def _add_transforms(self) -> None:
        place = 0
        while place < len(self._transforms):
            swap = self._swap_at(place)
            if swap and not self._is_array and self._starts_ops(place):
                self._convert_to_pixels(self._examples[place])
            if swap and self._is_array:
                self._add_swap(swap)
                place += len(swap.effects)
            else:
                kind = comparable_type(self._examples[place].image) if self._is_array else None
                transform, self._is_array = self._transforms[place], False
                original = OriginalTransform(self._rules, transform, kind)
                self._add_call(transform_name(transform), original)
                self._kept.append(self.stages[-1].name)
                place += 1

    def _swap_at(self, place: int) -> TargetSwap | None:
        with contextlib.suppress(NoMatchError, AttributeError):
            (image, contents, _), later = self._examples[place], self._transforms[place:]
            if image is None or contents is None:
                return None
            pairs = zip(later[:2], self._examples[place:], strict=False)
            on_image = [self._rules.on_image(it, example.image) for it, example in pairs]
            alone = on_image[0] is None
            swap = TransformSwap(None, 1) if alone else libraries.swap_for(on_image, image)
            if not swap or self._examples[place + swap.length].image is None:
                return None
            effects = [self._rules.effects(it, contents) for it in later[: swap.length]]
            members = [(it, self._member_swap(it, place)) for it in self._rules.members(later[0])]
            found = TargetSwap(place, swap.op, effects, members)
            require(not found.moves or found.geometric or members)
            return found
        return None

    def _member_swap(self, member: Any, place: int) -> TargetSwap:
        image, contents, _ = self._examples[place]
        swap = libraries.swap_for([self._rules.on_image(member, image)], image)
        if not swap or contents is None:
            raise NoMatchError
        return TargetSwap(place, swap.op, [self._rules.effects(member, contents)])

    def _starts_ops(self, place: int) -> bool:
        """Whether the image is pixels, and the swaps from here on have an op to use on them."""
        if not pixel_mode(self._examples[place].image):
            return False
        while place < len(self._transforms) and (swap := self._swap_at(place)):
            if swap.op:
                return True
            place += len(swap.effects)
        return False

    def _add_call(self, name: str, *steps: JointStep) -> None:
        fields = self._image_field, self.target_field
        call = JointCall(fields, self._rules if self._unpacked else None, steps)
        self.add(Python(call, name=name, fields=self._unpacked or fields))
        self._unpacked = None

    def _convert_to_pixels(self, example: TargetExample) -> None:
        """Has the last stage, which runs an original, give pixels. Or a first stage, if none."""
        if not self.stages:
            self._add_call("pixels")
        last, mode, self._is_array = self.stages[-1], pixel_mode(example.image), True
        assert example.contents is not None
        assert isinstance(last, Python)
        assert isinstance(last.call, JointCall)
        to_pixels = ToPixels(self._rules, comparable_type(example.image), mode, example.contents)
        call = replace(last.call, steps=(*last.call.steps, to_pixels))
        self.stages[-1] = last.model_copy(update={"call": call, "returns": mode})

    def _add_on_target(self, name: str, call: TargetCall | None, gives: Any = None) -> None:
        if call:
            self.add(TargetOp(name=name, field=self.target_field, call=call, gives=gives))

    def _add_swap(self, swap: TargetSwap) -> None:
        transforms = self._transforms[swap.place : swap.place + len(swap.effects)]
        names = list(map(transform_name, transforms))
        self.swapped += names
        self.target_swaps.append(swap)
        self._add_on_target(f"target_before_{names[0]}", swap.effects[0].before)
        if swap.moves and self._examples[swap.place].contents:
            self._declare(swap.effects[0].fill)
        if swap.op:
            self.add(swap.op)
        for name, effects in zip(names, swap.effects, strict=True):
            self._add_on_target(f"target_{name}" if swap.op else name, effects.after)

    def _declare(self, fill: float | None) -> None:
        """Makes the target follow the image, with masks padded by `fill`.

        One stage says so for as many ops as can share it, since another would part their kernel.
        """
        differs = fill is not None and fill != self._type.fill
        self._type = replace(self._type, fill=fill) if fill is not None else self._type
        if self._declared_at is None or (differs and self._has_fill):
            self._declared_at = len(self.stages)
            self._add_on_target("target", unchanged, self._type)
        elif differs:
            declaring = self.stages[self._declared_at]
            self.stages[self._declared_at] = declaring.model_copy(update={"gives": self._type})
        self._has_fill |= fill is not None

    def _unpack(self, names: Sequence[str]) -> None:
        self._widen_when_batched()
        if type(self._rules).unpack is not TargetRules.unpack:
            self._add_on_target("original_target", self._rules.unpack)
        if len(names) > 1 and not self.joined:
            call = functools.partial(_as_fields, tuple(names))
            self.add(Python(call, name="original_fields", fields=[self.target_field]))

    def _widen_when_batched(self) -> None:
        """If the last stages only convert a single mask, leaves that to its copy into the batch."""
        end, calls = len(self._transforms), list[Any]()
        for swap in reversed(self.target_swaps):
            adjoins = swap.place + len(swap.effects) == end and not swap.moves
            transforms = self._transforms[swap.place : end]
            if not (adjoins and all(map(self._rules.only_converts, transforms))):
                break
            end, calls = swap.place, calls + [it.after for it in swap.effects if it.after]
        dtype = self._examples[-1].dtype
        if calls and dtype and self._examples[end].dtype and self._declared_at is not None:
            ops = [it for it in self.stages if isinstance(it, TargetOp)][-len(calls) :]
            self.stages = [it for it in self.stages if all(it is not op for op in ops)]
            call = functools.partial(_as_narrow_array, dtype)
            self._add_on_target(
                "target_dtype", call, Mask(image=self._image_field, loaded_dtype=dtype)
            )
