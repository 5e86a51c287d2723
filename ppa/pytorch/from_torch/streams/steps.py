"""The steps that a stream applies to single samples, and a stream that is divided into such.

Stores' fingerprints hold the names of these classes and of their fields.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class SampleStep:
    """A function that a stream applies to each sample, or to one value in each."""

    call: Callable[[Any], Any]
    name: str
    key: Any = None
    """The value's key or position. With None, `call` takes the sample, and drops it by None."""
    is_filter: bool = False
    is_cheap: bool = False
    """It only rearranges or parses values, so it may run as the stream is read."""
    handler: Callable[[Exception], Any] | None = None
    """Is told of an error, and says whether to go on without that sample."""
    decodes_rgb: bool = False
    """It gives what `Image.open(...).convert("RGB")` gives."""

    def __call__(self, item: Any) -> Any:
        """The sample after it, or None if it is dropped."""
        try:
            if self.key is None:
                return self.call(item)
            return with_value(item, self.key, self.call(item[self.key]))
        except Exception as error:
            if self.handler and self.handler(error):
                return None
            raise


@dataclass(frozen=True)
class EachValue:
    """A step that works on some values of each sample, which are known once samples are seen."""

    step: SampleStep
    """Its `call` takes one value."""
    applies_to: Callable[[Any], bool]

    def on(self, keys: Sequence[Any]) -> list[SampleStep]:
        return [replace(self.step, key=key) for key in keys]

    def __call__(self, item: Any) -> Any:
        keys = [key for key in keys_of(item) or () if self.applies_to(item[key])]
        return run_steps(self.on(keys), item)


def keys_of(item: Any) -> tuple[Any, ...] | None:
    """The keys or positions of a plain dict, tuple or list. None for anything else."""
    if type(item) is dict:
        return tuple(item)
    return tuple(range(len(item))) if type(item) in (tuple, list) else None


def with_value(item: Any, key: Any, value: Any) -> Any:
    if isinstance(item, dict):
        return item | {key: value}
    return type(item)([*item[:key], value, *item[key + 1 :]])


def run_steps(steps: Iterable[Callable[[Any], Any]], item: Any) -> Any:
    for step in steps:
        if (item := step(item)) is None:
            break
    return item


@dataclass(frozen=True)
class Batching:
    """How a stream and its DataLoader make batches of samples."""

    size: int | None
    """None gives single samples, and `collate` then takes one."""
    drop_last: bool
    collate: Callable[[Any], Any]
    only_stacks: bool
    """`collate` is a library's usual function, so the engine may stand in for it."""


@dataclass(frozen=True)
class DividedStream:
    """A stream taken apart: its raw samples, whole and unshuffled where that is known how."""

    raw: Iterable[Any]
    steps: tuple[SampleStep | EachValue, ...]
    reference: Iterable[Any]
    """The samples after all the steps, as the stream's own code makes them."""
    seeded: Any
    """What holds the generators that the stream draws values from."""
    is_opaque: bool = False
    """Nothing is known of the stream's code, which may draw its order and values in any mix."""
    batching: Batching | None = None
    shuffles: bool = False
    rounds: int = 1
    """How often it gives all of `raw`."""
    endless: str | None = None
    """What makes it go on for more rounds than that."""
    length: int | None = None
    files: tuple[str, ...] = ()
    shards: int | None = None
    """The most workers that get samples."""

    def undivided(self) -> "DividedStream":
        return replace(self, raw=self.reference, steps=())
