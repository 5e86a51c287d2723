"""The kinds of stage. An op subclasses one of them, and writes its one method."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PlainSerializer

from ppa.errors import SpecError
from ppa.pipeline.definitions import NonEmptyStr, Stage, StageKind
from ppa.pipeline.fields import ImageWarp, ImageWindow
from ppa.pipeline.objects import Boxes, Floats, Kept
from ppa.pipeline.parsing import errors_under, parse_stage

Draws = NDArray[np.float64]
"""One sample's uniform random numbers in [0, 1), as many as the op's `draws`."""


class Map(Stage):
    """An op that gives one new value for each value. With `draws` above 0, it is a random map."""

    @abstractmethod
    def apply(self, value: Any, draws: Draws) -> Any:
        """The new value. It must leave `value` as it is, and use no randomness but `draws`."""


class GeometricMap(Map):
    """A map that crops, resizes, flips or warps an image. The image's annotations move with it."""

    chooses: ClassVar[str] = ""
    """What its draws decide: "window", "size", "flip" or "warp". Two alike can misalign."""

    @abstractmethod
    def window(self, size: tuple[int, int], draws: Draws) -> ImageWindow | ImageWarp:
        """What `apply` does to an image of this height and width."""


class Filter(Stage):
    """An op that keeps some samples and drops the others."""

    @property
    def stage_kind(self) -> StageKind:
        return "filter"

    @abstractmethod
    def keep(self, value: Any, draws: Draws) -> bool:
        """Whether the sample with this value goes on."""


class ObjectFilter(Stage):
    """An op that drops some of a sample's objects, by their boxes. The sample itself stays."""

    accepts = (Boxes,)

    field: NonEmptyStr = Field("boxes", description="a field's name")

    @abstractmethod
    def keep(self, boxes: Floats, draws: Draws) -> Kept:
        """For each box, whether its object stays."""


class FlatMap(Stage):
    """An op that makes any number of samples of one."""

    @property
    def stage_kind(self) -> StageKind:
        return "expand"

    @abstractmethod
    def expand(self, value: Any, draws: Draws) -> Iterable[Any]:
        """A value for each new sample. The other fields are copied."""


class SampleList(list[Any]):
    """A field of a batch that stays a list of each sample's value. Its arrays load as tensors."""


class BatchMap(Stage):
    """An op on a whole batch, such as MixUp. It comes last, and always runs online."""

    takes_lists: ClassVar[bool] = False
    """Whether the batch's fields are left as `SampleList`s, and are not padded or stacked."""

    @property
    def stage_kind(self) -> StageKind:
        return "batch"

    @abstractmethod
    def apply(self, batch: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
        """The fields to replace or add. It may also write to the batch's arrays.

        `self.field` is set by then, and `rng` is seeded for this batch.
        """


def _parse_inner(entries: object) -> tuple[Stage, ...]:
    if not isinstance(entries, list | tuple):
        raise ValueError("must be a list of ops")
    stages = []
    for position, entry in enumerate(entries):
        with errors_under("stages", position):
            stages.append(stage := parse_stage(entry))
            if stage.stage_kind != "map" or stage.key == "python":
                raise SpecError(
                    f"{stage.name} can't stand inside another stage, which holds only ppa's own "
                    "ops that give one sample for each. Move it out."
                )
    return tuple(stages)


InnerStages = Annotated[
    tuple[Stage, ...],
    BeforeValidator(_parse_inner),
    PlainSerializer(lambda stages: [stage.to_spec() for stage in stages]),
    Field(description="a list of ops"),
]


class Composite(Stage):
    """An op that holds other stages. They work on its field, and are named below it."""

    stages: InnerStages = Field(min_length=1)

    @property
    def declared_random(self) -> bool:
        return self.draws > 0 or any(stage.declared_random for stage in self.stages)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"stages": [{it.key: it.identity()} for it in self.stages]}

    def inner(self, field: str, prefix: str = "") -> tuple[Stage, ...]:
        """The stages as they run on `field`, with names of their own, which seed their draws."""
        names = [stage.name for stage in self.stages]
        placed = []
        for position, stage in enumerate(self.stages):
            number = f"_{position + 1}" if stage.name in names[:position] else ""
            name = f"{self.name}.{prefix}{stage.name}{number}"
            own_field = None if stage.fields else stage.field or field
            placed.append(stage.model_copy(update={"name": name, "field": own_field}))
        return tuple(placed)


class Choice(Composite):
    """A composite that runs one of several branches on each sample, chosen at random."""

    work = "augment"
    draws = 1

    @abstractmethod
    def branches(self, field: str) -> Sequence[Sequence[Stage]]:
        """The stages of each branch."""

    @abstractmethod
    def choose(self, draws: Draws) -> int:
        """The number of the branch that runs."""


class Fork(Composite):
    """A composite that copies its field, and runs stages on each copy."""

    stages: InnerStages = ()
    keep: Annotated[bool, Field(strict=True)] = Field(False, description="true or false")
    """Whether the field itself stays in the sample."""

    @abstractmethod
    def copies(self) -> Mapping[str, Sequence[Stage]]:
        """The name of each copy, and the stages that run on it."""
