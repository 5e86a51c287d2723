"""Finds where a dataset makes several views of one image, as SimCLR's and DINO's do.

The user's code is run on tokens in place of images. A token allows nothing but passing it on, so
code that does more fails here, and then runs as it is.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch.calls.call_graph import ViewBranches
from ppa.pytorch.from_torch.held_callables import held_at, with_callables_replaced
from ppa.pytorch.from_torch.libraries import flatten_transforms
from ppa.pytorch.from_torch.probe import MAX_CALLS, DatasetProbe, TransformSite, temporary_seed
from ppa.pytorch.from_torch.untransformed import PendingResult
from ppa.pytorch.item_structure import ItemPath, common_paths, value_at


@dataclass(frozen=True)
class ViewLayout:
    """Where each view of an image goes in an item, and which transforms make it."""

    paths: tuple[ItemPath, ...]
    """In the order in which the views are made."""
    calls: tuple[tuple[ItemPath, ...], ...] | None
    """For each, where the dataset's last transform holds the ones that it calls in turn.

    None if the dataset itself calls its whole transform once for each view.
    """

    def divide(self, transforms: Sequence[Any]) -> tuple[list[Any], list[list[Any]]]:
        """The transforms that run once for an image, and those that then run for each view."""
        if self.calls is None and isinstance(branches := transforms[0], ViewBranches):
            return list(branches.shared), [list(chain) for chain in branches.views]
        if self.calls is None:
            return [], [list(transforms) for _ in self.paths]
        *shared, maker = transforms
        return shared, [flatten_transforms([held_at(maker, at) for at in it]) for it in self.calls]


class _Token:
    """Stands for an image. It notes any look at it, even by `isinstance` or `hasattr`."""

    def __init__(self, looks: list[str]) -> None:
        self.looks = looks

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "looks").append(name)
        return object.__getattribute__(self, name)


def trace_views(maker: Any, place: ItemPath) -> ViewLayout:
    """The views that `maker` gives, at `place` in an item. Raises if it does anything else."""
    looks: list[str] = []
    tokens, inputs = [_Token(looks)], list[int]()
    chains: list[tuple[ItemPath, ...]] = [()]

    def call(path: ItemPath, token: _Token) -> _Token:
        inputs.append(number := tokens.index(token))
        chains.append((*chains[number], path))
        tokens.append(_Token(looks))
        return tokens[-1]

    result = with_callables_replaced(maker, lambda path, _: functools.partial(call, path))(
        tokens[0]
    )
    if looks:
        raise ValueError("it looks at the image")
    ends = sorted((tokens.index(value_at(result, path)), path) for path in common_paths([result]))
    # Two views may share only the image itself, or they would share random draws too.
    used = [number for number in inputs if number] + [number for number, _ in ends]
    if len(ends) < 2 or sorted(used) != list(range(1, len(chains))):
        raise ValueError("its results are not independent views")
    return ViewLayout(tuple((*place, *path) for _, path in ends), tuple(chains[n] for n, _ in ends))


def views_of_transform(
    probe: DatasetProbe, transforms: Sequence[Any], place: ItemPath
) -> ViewLayout | None:
    """The views that the last transform makes, if it only calls other transforms that it holds."""
    with contextlib.suppress(Exception), temporary_seed(probe.generators):
        draws, state = probe.generators.snapshot(), DependencyScan(transforms[-1]).digests
        views = trace_views(transforms[-1], place)
        # One that draws or counts may make other views of a later image.
        if (
            not probe.generators.drawn_from(draws)
            and DependencyScan(transforms[-1]).digests == state
        ):
            return views
    return None


def views_of_dataset(probe: DatasetProbe) -> tuple[TransformSite, ViewLayout] | None:
    """The views of a dataset that calls its `transform` several times on one image."""
    images: list[Any] = []

    def call(image: Any) -> Any:
        if len(images) > MAX_CALLS:
            return probe.dataset.transform(image)
        images.append(image)
        return PendingResult(None, len(images) - 1)

    def locate(item: Any) -> tuple[ItemPath, ...]:
        values = {path: value_at(item, path) for path in common_paths([item])}
        found = sorted(
            (it._number, at) for at, it in values.items() if isinstance(it, PendingResult)
        )
        if [number for number, _ in found] != list(range(len(images))) or len(
            set(map(id, images))
        ) != 1:
            raise ValueError("its results are not views of one image")
        images.clear()
        return tuple(path for _, path in found)

    with contextlib.suppress(Exception):
        (paths,) = set(probe.items_with("transform", call, locate))
        if len(paths) > 1:
            return TransformSite("transform", paths, paths[:1], True, (), None), ViewLayout(
                paths, None
            )
    return None
