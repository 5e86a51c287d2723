"""The ops that hold other stages: `maybe`, `one_of` and `views`."""

import itertools
from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from ppa.pipeline.definitions import NonEmptyStr, Probability, Stage, number_between
from ppa.pipeline.kinds import Choice, Draws, Fork


class Maybe(Choice):
    """Runs all of its stages with probability `p`, and otherwise none."""

    key = "maybe"

    p: Probability = 0.5

    def branches(self, field: str) -> Sequence[Sequence[Stage]]:
        return self.inner(field), ()

    def choose(self, draws: Draws) -> int:
        return 0 if draws[0] < self.p else 1


class OneOf(Choice):
    """Runs one of its stages, chosen at random."""

    key = "one_of"

    weights: tuple[Annotated[float, number_between(0)], ...] | None = Field(
        None, description="a list of numbers of 0 or more"
    )
    """Each stage's chance is in proportion to its weight. By default, all are alike."""

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        weights = self.weights
        if weights is not None and (len(weights) != len(self.stages) or not sum(weights)):
            raise ValueError("weights needs a number for each stage, and not all of them 0")
        return self

    def branches(self, field: str) -> Sequence[Sequence[Stage]]:
        return [(stage,) for stage in self.inner(field)]

    def choose(self, draws: Draws) -> int:
        ends = list(itertools.accumulate(self.weights or [1] * len(self.stages)))
        return bisect(ends, draws[0], key=lambda end: end / ends[-1])


class Views(Fork):
    """Makes several fields of one, each by its stages with draws of its own, as SimCLR does."""

    key = "views"

    names: tuple[NonEmptyStr, ...] = Field(
        min_length=1, max_length=64, description="a list of up to 64 names for the new fields"
    )

    @model_validator(mode="after")
    def _is_clear(self) -> Self:
        if len(set(self.names)) < len(self.names):
            raise ValueError("names must differ")
        if any(stage.field or stage.fields for stage in self.stages):
            raise ValueError("its stages work on each view, so they can't name a field")
        return self

    def copies(self) -> Mapping[str, Sequence[Stage]]:
        return {name: self.inner(name, prefix=f"{name}.") for name in self.names}
