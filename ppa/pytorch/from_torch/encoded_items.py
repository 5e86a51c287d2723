"""A dataset's untransformed items, with each image still as the file that the dataset opens.

Stores' fingerprints hold the names of `EncodedItems`, `DeferredDecoding` and their fields.
"""

import bisect
import contextlib
import gc
import io
import itertools
import os
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ppa.building.file_access import data_paths_read, log_python_accesses
from ppa.engine.python_step import explain_user_error
from ppa.engine.random_generators import RandomGenerators
from ppa.errors import Error, ReadError, UnsplittableItemError
from ppa.ops.image_decoding import DecodeAsImageFolder
from ppa.pipeline.dependency_scan import DependencyScan
from ppa.pytorch.from_torch import deferred_decoding as deferred
from ppa.pytorch.from_torch.deferred_decoding import (
    Decoder,
    DecodingStep,
    Deferral,
    FileDamage,
    PendingImage,
)
from ppa.pytorch.from_torch.difference import first_difference
from ppa.pytorch.from_torch.probe import temporary_seed
from ppa.pytorch.from_torch.untransformed import Untransformed, unsplittable
from ppa.pytorch.item_structure import WholeItem, container_keys

CHECKED_ROWS = 10_000
"""So many items are listed before a dataset's files are trusted to be all that it decodes."""
_REPEATED_ROWS = 400
_MAX_LISTED_NUMBERS = 1_000
_OTHERWISE = "opens its image otherwise than those that were tried"
_TO_RGB = (DecodingStep(deferred.OPEN), DecodingStep("convert", ("RGB",)))
_TO_ARRAY = (DecodingStep("numpy.array"), DecodingStep("numpy.asarray"))
_TURN = DecodingStep("PIL.ImageOps.exif_transpose")


def native_decoder(decoder: Decoder) -> DecodeAsImageFolder | None:
    """ppa's op that gives the same pixels, if there is one."""
    steps = decoder.steps
    if steps[-1] in _TO_ARRAY:
        steps = steps[:-1]
    if tuple(step for step in steps if step != _TURN) != _TO_RGB:
        return None
    return DecodeAsImageFolder(exif="apply") if _TURN in steps else DecodeAsImageFolder()


@dataclass(frozen=True)
class DeferredDecoding:
    """Which fields of a dataset's items can stay files' bytes, and how those are then decoded."""

    decoders: Mapping[str, Decoder]
    """By field."""
    chosen: int | None
    """As `Deferral.chosen`."""
    decodes: bool
    """The dataset needs the image too: it looks at its size, or deals with a damaged file."""
    lists_files: bool = False
    """An item is only files' names and a few small values, which can be listed ahead."""
    label_type: type | None = None
    """Then, the type of the field `label` if that is a whole number."""


@dataclass(frozen=True)
class EncodedItems:
    """A sequence of dicts of fields, like `Untransformed`, but with bytes in place of images."""

    items: Untransformed
    decoding: DeferredDecoding

    @property
    def classes(self) -> list[str]:
        return self.items.classes

    def __len__(self) -> int:
        return len(self.items)

    def _namespaces(self) -> list[dict[str, Any]]:
        """The globals of each dataset's `__getitem__`, and of those of the datasets in it."""
        found = []
        for dataset, _ in self.items.pieces[:1]:
            while hasattr(type(dataset), "__getitem__"):
                found.append(getattr(type(dataset).__getitem__, "__globals__", {}))
                dataset = getattr(dataset, "dataset", None)
        return found

    def pending(
        self, indices: Iterable[int], deferral: Deferral, names: Sequence[str] = ()
    ) -> Generator[dict[str, Any], None, None]:
        """Items with `PendingImage`s. By default only the decoders' functions are intercepted."""
        used = {step.name for it in self.decoding.decoders.values() for step in it.steps}
        names = names or sorted(used & {*deferred.OPENERS, *deferred.CONVERTERS})
        with deferred.deferring(deferral, names, self._namespaces()):
            for index in indices:
                deferral.opened, deferral.images = 0, []
                try:
                    fields = self.items[index]
                except TypeError:
                    if not (deferral.refused if deferral.has_failed else deferral.images):
                        raise
                    deferral.refused = True
                if deferral.refused:
                    raise unsplittable(index, _OTHERWISE)
                yield fields

    def with_sources(self, index: int, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields with a path or bytes for each image. Raises if one is decoded otherwise."""
        for name, value in fields.items():
            if name in self.decoding.decoders and type(value) is PendingImage:
                fields[name], steps = value.ppa_recipe()
                if steps == self.decoding.decoders[name].steps:
                    continue
            elif name not in self.decoding.decoders and not _holds_pending(value):
                continue
            raise unsplittable(index, _OTHERWISE)
        return fields

    def rows(self, indices: Sequence[int]) -> Iterator[dict[str, Any]]:
        """These items with paths in place of images. No file is read."""
        generators, decoding = RandomGenerators(self.items), self.decoding
        items = self.pending(indices, Deferral(decoding.chosen))
        with temporary_seed(generators), contextlib.closing(items):
            before = generators.snapshot()
            for index in indices:
                row = self.with_sources(index, _listed(items, index))
                if any(type(row[name]) is not str for name in decoding.decoders):
                    raise unsplittable(index, _OTHERWISE)
                if decoding.label_type not in (None, type(row.get("label"))):
                    raise unsplittable(
                        index, "has another type of label than those that were tried"
                    )
                yield row
            if generators.drawn_from(before):
                raise UnsplittableItemError(
                    "an item draws at random before its transform, unlike those that were tried. "
                    "Pass whole=True to from_torch."
                )

    def __getitem__(self, index: int) -> dict[str, Any]:
        decoding = self.decoding
        deferral = Deferral(decoding.chosen, decoding.decodes)
        try:
            (fields,) = self.pending([index], deferral)
            fields = self.with_sources(index, fields)
        except Exception as error:
            if not (deferral.images or isinstance(error, UnsplittableItemError)):
                raise
            # This item does more with its image, or has a blank in place of a damaged file.
            fields = self.items[index]
            return fields | {name: self._encoded(index, fields, name) for name in decoding.decoders}
        paths = {name: it for name in decoding.decoders if type(it := fields[name]) is str}
        return fields | {name: Path(path).read_bytes() for name, path in paths.items()}

    def _encoded(self, index: int, fields: Mapping[str, Any], name: str) -> Any:
        """An image that the dataset has decoded itself, in a form that the decoder gives back."""
        if not native_decoder(self.decoding.decoders[name]):
            return (fields[name],)
        pixels, file = np.asarray(fields[name]), io.BytesIO()
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise unsplittable(index, _OTHERWISE)
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def itself(self) -> "EncodedItems":
        """The function that a `PythonSource` calls to get this sequence."""
        return self


def _listed(items: Iterator[dict[str, Any]], index: int) -> dict[str, Any]:
    """The next item, which is that of this index. Any failure becomes an error of ppa's."""
    try:
        return next(items)
    except Error:
        raise
    except Exception as error:
        if isinstance(explained := explain_user_error("the dataset", error), ReadError):
            raise explained from None
        raise unsplittable(index, f"fails ({error!r}), so its file can't be listed") from error


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, WholeItem):
        value = value.item
    if (keys := container_keys(value)) is None:
        yield value
    for key in keys or ():
        yield from _leaves(value[key])


def _holds_pending(value: Any) -> bool:
    return type(value) not in (int, str) and any(type(it) is PendingImage for it in _leaves(value))


def _is_small(value: Any) -> bool:
    """Whether a value is a few numbers or texts, such as a label or some boxes."""
    count = 0
    for leaf in _leaves(value):
        if not isinstance(leaf, int | float | str | np.generic | np.ndarray | torch.Tensor | None):
            return False
        count += int(np.prod(getattr(leaf, "shape", ())))
    return count <= _MAX_LISTED_NUMBERS


def _traced(items: EncodedItems, indices: Sequence[int]) -> DeferredDecoding:
    """The decoders that these items share. Raises if they differ, or the dataset keeps an image."""
    decoding = items.decoding
    deferral, found = Deferral(decoding.chosen, decoding.decodes), []
    for fields in items.pending(indices, deferral, [*deferred.OPENERS, *deferred.CONVERTERS]):
        pending = (name for name, it in fields.items() if type(it) is PendingImage)
        found.append({name: Decoder(fields[name].ppa_recipe()[1]) for name in pending})
    images, deferral.images, fields = list(map(weakref.ref, deferral.images)), [], {}
    if any(it() is not None for it in images):
        gc.collect()
    if any(it() is not None for it in images) or any(it != found[0] for it in found):
        raise ValueError("it caches its images, or decodes each in its own way")
    if any(deferred.MODE_ASKED in decoder.steps for decoder in found[0].values()):
        raise ValueError("it does not only convert an image of another mode")
    return replace(decoding, decoders=found[0])


def _survives(items: EncodedItems, index: int, number: int, damage: FileDamage) -> bool:
    """Whether the dataset gives an item even if its file of this number is bad."""
    deferral = Deferral(items.decoding.chosen, fails=True, damaged_file=number, damage=damage)
    with contextlib.suppress(Exception):
        try:
            (fields,) = items.pending([index], deferral)
        except Error:  # its way out has met a token
            return True
        return deferral.has_failed and all(fields[it] is not None for it in items.decoding.decoders)
    return False


def _handles_damage(items: EncodedItems, indices: Sequence[int]) -> bool:
    """Whether any of the joined datasets deals with any kind of damage to any of its files."""
    for index in {bisect.bisect_right(items.items.starts, it): it for it in indices}.values():
        list(items.pending([index], intact := Deferral(items.decoding.chosen)))
        if any(_survives(items, index, n, how) for n in range(intact.opened) for how in FileDamage):
            return True
    return False


def _listing(items: EncodedItems, indices: Sequence[int]) -> DeferredDecoding | None:
    """The decoding, if the items come from the dataset's own variables and no file but images."""
    with contextlib.suppress(Exception):
        with log_python_accesses() as accesses:
            rows = list(items.rows(indices))
        images = {os.path.realpath(row[name]) for row in rows for name in items.decoding.decoders}
        reads_more = {*map(os.path.realpath, data_paths_read(accesses, set()))} - images
        if reads_more or not all(_is_small(it) for row in rows for it in row.values()):
            return None
        repeated = np.resize(indices, _REPEATED_ROWS).tolist()
        if first_difference(list(items.rows(repeated)), (rows * _REPEATED_ROWS)[:_REPEATED_ROWS]):
            return None  # it counts, or draws from a generator that is out of reach
        count, kinds = min(len(items), CHECKED_ROWS), set[type]()
        for row in items.rows(np.linspace(0, len(items) - 1, count).astype(int).tolist()):
            kinds.add(type(row.get("label")))
        kind, *others = kinds
        is_whole_number = kind is int or issubclass(kind, np.integer)
        label_type = kind if is_whole_number and not others else None
        if not DependencyScan(items, contents=False).files:
            return replace(items.decoding, lists_files=True, label_type=label_type)
    return None


def find_deferred_decoding(
    items: Untransformed, indices: Sequence[int], generators: RandomGenerators
) -> DeferredDecoding | None:
    """The best way to leave the items' images undecoded, by trying some. None if there is none."""
    # Without decoding if that is possible; and all of an item's files, else its first or second.
    for decodes, chosen in itertools.product((False, True), (None, 0, 1)):
        encoded = EncodedItems(items, DeferredDecoding({}, chosen, decodes))
        with contextlib.suppress(Exception), temporary_seed(generators):
            encoded = replace(encoded, decoding=_traced(encoded, indices))
            if not encoded.decoding.decoders:
                if chosen is None:
                    return None
                continue
            pending = list(encoded.pending(indices, Deferral(chosen, decodes)))
            for index, fields in zip(indices, pending, strict=True):
                encoded.with_sources(index, fields)
            if decodes or not _handles_damage(encoded, indices):
                may_list = not decodes and chosen is None
                return (may_list and _listing(encoded, indices)) or encoded.decoding
    return None
