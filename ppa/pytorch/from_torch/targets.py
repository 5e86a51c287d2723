"""The target of a transform that takes several values: all that it is given besides the image.

A target travels as one field, in its library's own classes. ppa's ops work on the image, and the
target follows their windows by that library's conventions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ppa.engine.python_step import explain_user_error
from ppa.errors import Error, UnsplittableItemError
from ppa.ops.mask import Mask
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pipeline.fields import Annotation, FieldType, ImageWindow
from ppa.pipeline.kinds import Draws, Map

TargetCall = Callable[[Any], Any]
Size = tuple[int, int]
MASKS, POINTS = "masks", "boxes or keypoints"
"""What a target may hold that geometry changes."""


class TargetEffects(NamedTuple):
    """What a swapped transform does to the target, besides moving it with the image."""

    before: TargetCall | None = None
    after: TargetCall | None = None
    fill: float | None = None
    """What it pads masks with. None if it does not."""


class TargetRules(ABC):
    """How one library's transforms treat a target. Stores' fingerprints hold subclasses' fields."""

    @abstractmethod
    def pack(self, image: Any, *values: Any) -> Any:
        """The target that the transform's other arguments make."""

    def unpack(self, target: Any) -> Any:
        """The one value, or a tuple of the several, that the dataset gets besides the image."""
        return target

    @abstractmethod
    def call(self, transform: Any, image: Any, target: Any) -> tuple[Any, Any]:
        """The image and the target after one of the library's transforms, run as it is."""

    @abstractmethod
    def contents(self, target: Any) -> frozenset[str] | None:
        """Which of `MASKS` and `POINTS` it holds. None if it holds what can't follow an op."""

    @abstractmethod
    def follow(self, target: Any, windows: Sequence[ImageWindow], fill: float) -> Any:
        """The target once its image has been through these windows."""

    @abstractmethod
    def on_image(self, transform: Any, image: Any) -> Any:
        """What the transform is to such an image alone. None if it leaves that as it is."""

    @abstractmethod
    def effects(self, transform: Any, contents: frozenset[str]) -> TargetEffects:
        """Raises `NoMatchError` unless these and `follow` do to the target all that it does."""

    @abstractmethod
    def with_window(self, transform: Any, window: ImageWindow) -> Any:
        """A copy of a geometric transform that takes this window in place of drawing one."""

    def members(self, transform: Any) -> list[Any]:
        """The single transforms inside one that runs all of them in turn, or none."""
        return []

    def only_converts(self, transform: Any) -> bool:
        """Whether it does no more to a mask than change its class or dtype."""
        return False


def refuse_unusual(what: str) -> NoReturn:
    raise UnsplittableItemError(
        f"an item has {what}, unlike those that were tried. Pass swap=False to from_torch."
    )


def real_moves(windows: Sequence[ImageWindow]) -> list[ImageWindow]:
    """Those of the windows that change anything."""
    return [it for it in windows if it[:5] != ImageWindow.whole(it.image_size)[:5]]


def moved_masks(
    masks: NDArray[Any], windows: Sequence[ImageWindow], fill: float, nearest: str
) -> NDArray[Any]:
    """Masks of any dtype, whose last axes are height and width, after the windows."""
    bits = np.dtype(f"i{masks.itemsize}" if masks.itemsize > 1 else "u1")
    kind = Mask(fill=int(np.array(fill).astype(masks.dtype).view(bits)), nearest=nearest)
    return kind.follow(np.require(masks, None, ["C", "W"]).view(bits), windows).view(masks.dtype)


@dataclass(frozen=True)
class Target(Annotation):
    """The field type of a target, which follows its image by a library's rules."""

    description = "a target"

    rules: Any = None
    fill: float = 0

    @classmethod
    def convert(cls, value: Any) -> Any:
        return value

    def move(self, value: Any, window: ImageWindow) -> Any:
        return self.follow(value, [window])

    def follow(self, value: Any, moves: Sequence[Any]) -> Any:
        return self.rules.follow(value, moves, self.fill)


class TargetOp(Map, in_specs=False):
    """An op that calls a library's code on a target. Unlike a user's, that may run in threads."""

    key = "on_target"
    holds_gil = True

    call: Any = Field(exclude=True)
    gives: Any = Field(None, exclude=True)
    """The field's type from here on, if that changes."""

    def output(self, value: FieldType) -> FieldType:
        kind: FieldType = self.gives or value
        return replace(kind, guessed=True)

    def apply(self, value: Any, draws: Draws) -> Any:
        try:
            return self.call(value)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise explain_user_error(self.name, error) from None

    def identity(self) -> dict[str, Any]:
        code = DependencyScan((self.call, self.gives)).digests
        return self.options("name") | {"call": self.name, "code": code}
