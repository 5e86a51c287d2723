"""The `coco` source: the images that a COCO JSON file lists, with their objects."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ppa.errors import InputError
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline.sources import Coco
from ppa.sources.annotated import coco_json
from ppa.sources.annotated.coco_json import CocoDocument, ImageId
from ppa.sources.annotated.coco_layout import find_annotations, find_images
from ppa.sources.annotated.image_headers import (
    Size,
    coded_size,
    decoded_size,
    require_same_turn,
    require_size,
)
from ppa.sources.annotated.layout import below, refuse_unpaired
from ppa.sources.annotated.objects import (
    BACKGROUND,
    MAX_CLASSES,
    ObjectReader,
    object_listing,
    object_rows,
    require_mirrored,
)
from ppa.sources.catalog import Positions, SampleCatalog, deduplicate_keys, string_array
from ppa.sources.listing import FileField, SourceListing
from ppa.storage.locations import is_url
from ppa.units import format_count

_UNUSED_ID = "N/A"  # as in torchvision's lists of COCO's classes
_IS_BACKGROUND = re.compile(r"[\W_]*(background|bg)[\W_]*", re.I)
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_IMAGES_TRIED = 4


@dataclass(frozen=True)
class CocoReader(ObjectReader):
    """Gives each image's objects, having checked its size against the JSON file's."""

    path: str
    image_ids: pa.Array
    sizes: Positions
    """Each image's height and width, or zeros if the file gives none."""

    def take(self, positions: Positions) -> Self:
        image_ids, sizes = self.image_ids.take(positions), self.sizes[positions]
        return replace(super().take(positions), image_ids=image_ids, sizes=sizes)

    def image_size(self, position: int, image: EncodedBytes) -> Size:
        height, width = self.sizes[position].tolist()
        has_size = bool(height and width)
        if not self.decoder:
            return (height, width) if has_size else coded_size(image)
        if has_size:
            require_size(image, self.decoder, (height, width), self.path)
        require_same_turn(image, self.decoder, self.source.exif, has_size)
        return (height, width) if has_size else decoded_size(image, self.decoder)

    def segmentation(self, outline: bytes, size: Size) -> Any:
        return coco_json.unpacked_outline(outline)

    def completed(self, values: dict[str, Any], position: int, size: Size) -> dict[str, Any]:
        return values | {"image_id": self.image_ids[position].as_py()}

    def versions(self) -> Iterator[str]:
        columns = super().versions(), self.image_ids.to_pylist(), self.sizes.tolist()
        return map(ascii, zip(*columns, strict=True))


class _CocoImage(NamedTuple):
    """An entry of the file's `images`."""

    id: ImageId
    name: str
    height: int
    width: int


def _parse_images(document: CocoDocument) -> list[_CocoImage]:
    """The images in the order of their ids, as torchvision's `CocoDetection` has them."""
    images: dict[ImageId, _CocoImage] = {}
    for entry in document.images:
        try:
            name = entry["file_name"].replace("\\", "/").removeprefix("./")
            size = (round(float(entry.get(side) or 0)) for side in ("height", "width"))
            image = _CocoImage(coco_json.plain_id(entry["id"]), name, *size)
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            raise InputError(
                f"{document.path}: the image {entry!r:.120} needs an id and a file_name, and "
                "numbers for its width and height. Correct it."
            ) from None
        if (other := images.setdefault(image.id, image)) != image:
            raise InputError(
                f"{document.path} gives the id {image.id} to both {other.name} and {image.name}. "
                "Give each image its own."
            )
    if not images:
        raise InputError(f"{document.path} lists no images. Name the file that does.")
    return sorted(images.values(), key=lambda image: (isinstance(image.id, str), image.id))


def _category_names(document: CocoDocument) -> dict[int, str]:
    names: dict[int, str] = {}
    for entry in document.categories:
        number = coco_json.plain_id(entry.get("id")) if isinstance(entry, dict) else ""
        if isinstance(number, str) or not 0 <= number < MAX_CLASSES:
            raise InputError(
                f"{document.path}: the category {entry!r:.120} needs an id from 0 to "
                f"{MAX_CLASSES - 1:,}. Correct it."
            )
        if (other := names.setdefault(number, name := str(entry.get("name", number)))) != name:
            raise InputError(
                f'{document.path} gives the id {number} to both "{other}" and "{name}". '
                "Give each category its own."
            )
    return names


def _labels(document: CocoDocument) -> tuple[NDArray[Any], list[str], tuple[str, ...]]:
    """Each annotation's label, the name of each label, and notes. Label 0 is the background."""
    names, ids = _category_names(document), document.numbers["category"]
    document.refuse(
        ~np.isin(ids, list(names)),
        'has the category {category:g}, which is not among "categories". Add it there.',
    )
    # By the categories and not by those in use, so that a training and a validation file agree.
    shift = int(0 in names and not _IS_BACKGROUND.fullmatch(names[0]))
    classes = [names.get(it - shift, _UNUSED_ID) for it in range(max(names, default=0) + shift + 1)]
    note = "A category has the id 0, which models keep for the background, so labels are ids + 1."
    return ids + shift, [BACKGROUND, *classes[1:]], (note,) if shift else ()


def mirrored_by_name(names: Sequence[object]) -> list[int] | None:
    """Each keypoint's partner in a mirror image, if their names pair each left with a right."""
    plain = [re.sub("(?<=[a-zLR])(?=[A-Z][a-z])", "_", str(name)).lower() for name in names]
    partners = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in plain]
    if partners == plain or set(partners) != set(plain) or len(set(plain)) < len(plain):
        return None
    return list(map(plain.index, partners))


def declared_mirror_order(document: CocoDocument) -> list[int] | None:
    """The order in a mirror image that the names of all categories' keypoints agree on."""
    skeletons = (it["keypoints"] for it in document.categories if it.get("keypoints"))
    orders = [mirrored_by_name(it) if isinstance(it, list) else None for it in skeletons]
    return orders[0] if orders and all(it == orders[0] for it in orders) else None


def keypoint_count(document: CocoDocument) -> int:
    """How many keypoints most annotations have."""
    lengths = document.numbers["keypoint_numbers"]
    if not lengths.any():
        raise InputError(f"{document.path} has no keypoints. Name the file that does.")
    return int(np.median(lengths[lengths > 0])) // 3


def _keypoints(document: CocoDocument, source: Coco) -> NDArray[np.float32]:
    """Annotations × points × 3. Those of an annotation that has none are zeros: not labelled."""
    lengths, count = document.numbers["keypoint_numbers"], keypoint_count(document)
    document.refuse(
        (lengths > 0) & (lengths != 3 * count),
        f"has {{keypoint_numbers:g}} numbers as keypoints, and not 3 for each of {count} points. "
        "Give all objects one skeleton.",
    )
    require_mirrored(source, document.path, count, declared_mirror_order(document))
    points = np.zeros((len(lengths), count, 3), np.float32)
    points[lengths > 0] = document.points.reshape(-1, count, 3)
    points[~(points[..., 2] > 0) | ~np.isfinite(points).all(axis=2)] = 0
    return points


def _boxes(document: CocoDocument, sizes: Positions) -> NDArray[np.float32]:
    """The corners, clipped to the annotations' images, whose `sizes` these are."""
    boxes = np.column_stack([document.numbers[it] for it in ("x", "y", "width", "height")])
    document.refuse(~np.isfinite(boxes).all(axis=1), "has no bbox of four numbers. Add one.")
    document.refuse(
        (boxes[:, 2:] < 0).any(axis=1),
        "has a bbox whose width and height are {width:g} and {height:g}. Correct it.",
    )
    corners = boxes.astype(np.float32)  # before the sum, as in torchvision's reference
    corners[:, 2:] += corners[:, :2]
    limits = np.tile(np.where(sizes > 0, sizes, np.inf)[:, ::-1], 2)
    return corners.clip(0, limits).astype(np.float32)


def _objects(
    document: CocoDocument, source: Coco, sizes: Positions
) -> tuple[NDArray[np.void], tuple[str, ...]]:
    """A row for each annotation, as yet without its label, and notes on those that are left out."""
    points = _keypoints(document, source) if source.keypoints else np.zeros((1, 0, 3))
    objects = object_rows(len(document.ids), points.shape[1])
    objects["keypoints"], objects["area"] = points, document.numbers["area"]
    objects["iscrowd"], objects["kept"] = document.numbers["iscrowd"], True
    if not source.boxes:
        return objects, ()
    objects["boxes"] = boxes = _boxes(document, sizes)
    crowds = (objects["iscrowd"] > 0) & (source.crowds == "drop")
    flat = (boxes[:, 2:] <= boxes[:, :2]).any(axis=1) & ~crowds
    objects["kept"], notes = ~(crowds | flat), []
    if crowds.any() and "crowds" not in source.model_fields_set:
        notes.append(
            f"Left out {format_count(crowds.sum(), 'crowd')}, which a model would take for one "
            "object each. For evaluation, give the source crowds: keep."
        )
    if flat.any():
        notes.append(
            f"Left out {format_count(flat.sum(), 'object')} whose box has no area inside its "
            f"image, such as annotation {document.ids[int(flat.argmax())]}."
        )
    return objects, tuple(notes)


def _image_files(source: Coco, path: str, folder: str, names: list[str]) -> FileField:
    tried = names[:: len(names) // _IMAGES_TRIED + 1]
    root = below(folder, source.images) if source.images else find_images(path, tried)
    if not is_url(root):
        absent = [name for name in names if not os.path.isfile(os.path.join(root, name))]
        refuse_unpaired(path, absent, "image", f"that {root} lacks. Restore or unlist them.")
    return FileField(source.field, root, string_array(names)).listed()


def list_coco(source: Coco, decoder: DecodeImage | None) -> SourceListing:
    """List a `coco` source, whose images `decoder` is to decode."""
    path, folder = find_annotations(source)
    document = coco_json.read_coco(path, source.masks, source.keypoints)
    ids, names, *sides = map(list, zip(*_parse_images(document), strict=True))
    position_of, sizes = {it: position for position, it in enumerate(ids)}, np.column_stack(sides)
    owners = np.fromiter((position_of.get(it, -1) for it in document.image_ids), np.int64)
    document.refuse(
        owners < 0, 'is of the image {image}, which is not among "images". Add or remove it.'
    )
    labels, classes, notes = _labels(document)
    objects, object_notes = _objects(document, source, sizes[owners])
    objects["labels"] = labels
    if source.masks and len(objects) and not document.outlines.buffers()[2].size:
        raise InputError(f"{path} has no segmentations. Leave masks out of the source.")
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(len(ids) + 1))
    are_numbers = all(isinstance(it, int) and abs(it) < 2**63 for it in ids)
    image_ids = pa.array(ids if are_numbers else map(str, ids))
    reader = CocoReader(
        decoder,
        source,
        starts,
        objects[order],
        document.outlines.take(order),
        path,
        image_ids,
        sizes,
    )
    images = _image_files(source, path, folder, names)
    catalog = SampleCatalog.of(deduplicate_keys(names), None, classes)
    return object_listing(catalog, images, reader, [path], (*notes, *object_notes))
