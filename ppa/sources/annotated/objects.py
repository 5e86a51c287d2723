"""A dataset's objects, held in arrays, and the reader that gives those of one image."""

import abc
import array
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ppa.errors import InputError
from ppa.ops.coco_masks import encode_masks
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.pipeline.sources import ObjectSource
from ppa.sources.annotated.image_headers import Size
from ppa.sources.catalog import Positions, SampleCatalog, string_array
from ppa.sources.listing import AnnotationReader, FileField, SourceListing
from ppa.units import format_count

BACKGROUND = "__background__"
"""What torchvision calls label 0."""
MAX_CLASSES = 1_000_000


def object_rows(count: int, keypoints: int) -> NDArray[np.void]:
    """A table of zeros, with a row for each object. One that is not `kept` only paints a class."""
    columns = [("boxes", "f4", 4), ("labels", "i8"), ("iscrowd", "i8"), ("area", "f4")]
    return np.zeros(count, [*columns, ("keypoints", "f4", (keypoints, 3)), ("kept", "?")])


class OutlineList:
    """Collects each object's outline as bytes, without a Python object for any."""

    def __init__(self) -> None:
        self._data, self._ends = bytearray(), array.array("q", [0])

    def append(self, outline: bytes) -> None:
        self._data += outline
        self._ends.append(len(self._data))

    def to_array(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self._ends) - 1, buffers)


@dataclass(frozen=True)
class ObjectReader(AnnotationReader):
    """The base of the readers of boxes, labels, masks and keypoints."""

    source: ObjectSource
    starts: Positions
    """Where each sample's objects begin, and then where the last one's end."""
    objects: NDArray[np.void]
    """As from `object_rows`."""
    outlines: pa.Array
    """For each object, the bytes that its mask is made from."""

    def take(self, positions: Positions) -> Self:
        counts = np.diff(self.starts)[positions]
        starts = np.concatenate([[0], counts.cumsum()])
        rows = np.repeat(self.starts[positions] - starts[:-1], counts) + np.arange(starts[-1])
        objects, outlines = self.objects[rows], self.outlines.take(rows)
        return replace(self, starts=starts, objects=objects, outlines=outlines)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.source.types())[1:]

    def _objects_of(self, position: int) -> tuple[NDArray[np.void], list[bytes]]:
        start, stop = self.starts[position : position + 2].tolist()
        outlines = self.outlines[start:stop].to_pylist() if self.source.masks else []
        return self.objects[start:stop], outlines

    @abc.abstractmethod
    def image_size(self, position: int, image: EncodedBytes) -> Size:
        """The size that the annotations are for. Raises `BadValueError` if the image's differs."""

    @abc.abstractmethod
    def segmentation(self, outline: bytes, size: Size) -> Any:
        """An object's outline as COCO spells it: polygons in pixels, or run lengths."""

    def sample(self, position: int, files: Mapping[str, EncodedBytes]) -> dict[str, Any]:
        size = self.image_size(position, files[self.source.field])
        objects, outlines = self._objects_of(position)
        kept = objects[objects["kept"]]
        values = {name: kept[name].copy() for name in kept.dtype.names or ()}
        if self.source.masks:
            needed = objects["kept"] | np.fromiter(map(bool, outlines), np.bool_)
            objects, outlines = objects[needed], list(itertools.compress(outlines, needed))
            segmentations = [self.segmentation(outline, size) for outline in outlines]
            values["masks"] = encode_masks(segmentations, size, objects["labels"], objects["kept"])
        return self.completed(values, position, size)

    @abc.abstractmethod
    def completed(self, values: dict[str, Any], position: int, size: Size) -> dict[str, Any]:
        """A sample's fields, from those that its objects' rows give."""

    def versions(self) -> Iterator[str]:
        for position in range(len(self.starts) - 1):
            objects, outlines = self._objects_of(position)
            yield "".join(map(xxhash.xxh3_64_hexdigest, (objects.tobytes(), *outlines)))


def object_listing(
    catalog: SampleCatalog,
    images: FileField,
    reader: ObjectReader,
    files: Iterable[str],
    notes: tuple[str, ...],
) -> SourceListing:
    """The listing of a source of objects, whose annotations were read from `files`."""
    listing = SourceListing(catalog, images.root, (images,), annotations=reader)
    before = np.concatenate([[0], reader.objects["kept"].cumsum()])
    filled = np.flatnonzero(np.diff(before[reader.starts]))
    if (empty := len(catalog) - len(filled)) and "empty" not in reader.source.model_fields_set:
        notes += (
            f"Kept {format_count(empty, 'image')} with no object. To leave such images out, give "
            "the source empty: drop.",
        )
    if reader.source.empty == "drop":
        if not len(filled):
            raise InputError(f"no image in {images.root} has an object. Leave empty: drop out.")
        listing = replace(listing.take(filled), taken=None)
    return replace(listing, notes=notes, annotation_files=string_array(files))


def require_mirrored(
    source: ObjectSource, where: str, count: int, declared: Sequence[int] | None
) -> None:
    """Refuse a skeleton of `count` points that a flip would get wrong.

    `declared` is the order in a mirror image that the dataset's own files give or suggest.
    """
    if source.mirrored is not None:
        if len(source.mirrored) != count:
            raise InputError(
                f"{where} has {count} keypoints for each object, but the source's mirrored lists "
                f"{len(source.mirrored)}. Correct that."
            )
    elif tuple(declared or ()) != source.mirror_order:
        example = list(declared or range(count))
        origin = "as the file suggests" if declared else "if no point has a left and a right"
        raise InputError(
            f"{where} has keypoints that are not known to be COCO's 17 of a person, so a flip "
            "could mix up left and right. Give the source each point's partner in a mirror image: "
            f"mirrored: {example}, {origin}."
        )
