"""albumentations: its `Compose`, and its way of calling a transform with keywords."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ppa.pytorch.from_torch.adapters import unchanged


def sequence_members(transform: Any) -> Any:
    """A `Compose`'s transforms, unless it has `p` below 1, or boxes or keypoints to convert."""
    kind = type(transform)
    if (kind.__module__.partition(".")[0], kind.__name__) != ("albumentations", "Compose"):
        return None
    return None if transform.p < 1 or transform.processors else transform.transforms


@dataclass(frozen=True)
class Keyworded:
    """Wraps a transform that takes keywords and returns a dict, so that it takes plain values."""

    transform: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, *values: Any) -> Any:
        result = self.transform(**dict(zip(self.names, values, strict=True)))
        return unchanged(*(result[name] for name in self.names))
