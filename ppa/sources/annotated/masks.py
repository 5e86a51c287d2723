"""The `masks` source: a folder of images beside a folder of their segmentation masks."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ppa.errors import BadValueError, InputError
from ppa.ops.decoders.jpeg import EncodedBytes
from ppa.ops.image_decoding import DecodeImage
from ppa.pipeline.sources import MaskFolders
from ppa.sources.annotated import layout
from ppa.sources.annotated.image_headers import coded_size, require_same_turn, require_size
from ppa.sources.annotated.layout import PartChooser, below, entry_named, folder_entries
from ppa.sources.catalog import Positions, SampleCatalog, iter_strings, string_array
from ppa.sources.listing import AnnotationReader, FileField, SourceListing, ignored_note
from ppa.sources.paths.held_out import purposes

_IMAGES_WORD = re.compile("jpegimages|leftimg8bit|images?|imgs?")
_MASKS_WORDS = (
    *("segmentationclass", "gtfine", "gtcoarse", "masks", "mask", "annotations", "annotation"),
    *("ann", "labels", "label", "segmentations", "segmentation", "seg", "gt", "ground_truth"),
)
"""What stands for that word in the name of the masks' folder, the likeliest first."""
_IMAGE_SUFFIXES = ("_leftimg8bit", "_image", "_img", "_sat")
_MASK_SUFFIXES = (
    *(f"_gt{it}_label{ids}" for it in ("fine", "coarse") for ids in ("trainids", "ids")),
    *("_mask", "-mask", ".mask", "_segmentation", "_seg", "_labels", "_label", "_gt", ""),
)
"""Of those that pair equally many images, the first is taken."""
_DEEPEST = 4


@dataclass(frozen=True)
class MaskSizeCheck(AnnotationReader):
    """Refuses a mask that has not its image's size, whether or not an op would notice."""

    image: str
    masks: FileField
    exif: str | None

    def take(self, positions: Positions) -> Self:
        return replace(self, masks=self.masks.take(positions))

    def sample(self, position: int, files: Mapping[str, EncodedBytes]) -> dict[str, Any]:
        if self.decoder:
            name = f"its mask {self.masks.root}/{os.fsdecode(self.masks.names[position].as_py())}"
            try:
                size = coded_size(files[self.masks.field], self.decoder.max_pixels)
            except BadValueError as error:
                raise BadValueError(f"{name}: {error}") from None
            require_size(files[self.image], self.decoder, size, name)
            require_same_turn(files[self.image], self.decoder, self.exif)
        return {}

    def versions(self) -> Iterator[str]:
        return iter_strings(self.masks.names)


def _folder_pairs(folder: str) -> dict[str, str]:
    """Each folder in this one that is named for images, with that of its masks."""
    names, pairs = folder_entries(folder)[0], {}
    for name in filter(lambda it: _IMAGES_WORD.search(it.lower()), names):
        partners = (entry_named(_IMAGES_WORD.sub(it, name.lower()), names) for it in _MASKS_WORDS)
        if partner := next(filter(None, partners), None):
            pairs[name] = partner
    return pairs


def find_folders(path: str, chooser: PartChooser) -> tuple[str, str]:
    """The folders of images and of masks. They are one if no name tells them apart."""
    folder = path
    for _ in range(_DEEPEST):
        if pairs := _folder_pairs(folder):
            name = chooser.choose(folder, pairs) if len(pairs) > 1 else min(pairs)
            return below(folder, name), below(folder, pairs[name])
        inner, files = folder_entries(folder)
        wraps = len(inner) == 1 and not layout.has_images(files)
        if (part := chooser.descend(folder)) == folder and not wraps:
            break
        folder = part if part != folder else below(folder, inner[0])  # as VOCdevkit/VOC2012
    return folder, folder


def _given_folders(source: MaskFolders, chooser: PartChooser) -> tuple[str, str]:
    if source.masks:
        named = filter(
            _IMAGES_WORD.fullmatch, map(str.lower, inner := folder_entries(source.path)[0])
        )
        images = source.images or entry_named(next(named, ""), inner) or "."
        return below(source.path, images), below(source.path, source.masks)
    if source.images:
        above, name = os.path.split(images := below(source.path, source.images))
        return images, below(above, _folder_pairs(above).get(name, name))
    return find_folders(source.path, chooser)


def _list_file(source: MaskFolders, images: str, chooser: PartChooser) -> str | None:
    """The text file that lists a part's stems, as Pascal VOC has them."""
    if source.split and source.split.lower().endswith(".txt"):
        return below(source.path, chooser.choose(source.path, [source.split]))
    folder = os.path.dirname(images)
    for name in ("imagesets", "segmentation"):
        if not (found := entry_named(name, folder_entries(folder)[0])):
            return None
        folder = below(folder, found)
    lists = [name for name in folder_entries(folder)[1] if name.lower().endswith(".txt")]
    return below(folder, chooser.choose(folder, lists)) if lists else None


def _with_suffix(names: Sequence[str], suffix: str) -> list[str]:
    return [name for name in names if name.rpartition(".")[0].lower().endswith(suffix)]


class StemTables(NamedTuple):
    """The images and the masks by their stems, and the suffix that the masks' names have."""

    images: dict[str, str]
    masks: dict[str, str]
    suffix: str

    @property
    def pairs(self) -> int:
        return sum(map(bool, layout.pair_by_stem(self.images, self.masks)))


def stem_tables(
    folders: tuple[str, str], images: list[str], masks: list[str], given: str | None = None
) -> StemTables:
    """The tables for the suffix that pairs the most images. In one folder, it marks the masks."""
    found = []
    for suffix in _MASK_SUFFIXES if given is None else [given.lower()]:
        if (own := _with_suffix(masks, suffix)) and (suffix or folders[0] != folders[1]):
            taken = set(own) if folders[0] == folders[1] else set()
            others = [name for name in images if name not in taken]
            shared = (
                it for it in _IMAGE_SUFFIXES if all(_with_suffix([name], it) for name in others)
            )
            for ending in ("", *shared):
                stems = layout.by_stem(folders[0], others, ending)
                found.append(StemTables(stems, layout.by_stem(folders[1], own, suffix), suffix))
    if not found:
        raise InputError(
            f"{folders[1]} holds no masks. Give the source the options images and masks, which "
            "name their folders, or the suffix of the masks' names."
        )
    return max(found, key=lambda it: it.pairs)


def _listed_pairs(path: str, tables: StemTables) -> tuple[list[str], list[str]]:
    """The images and masks of the stems in a list, which other files need not have."""
    stems = dict.fromkeys(sorted(layout.listed_lines(path)))
    if not stems:
        raise InputError(f"{path} lists no images. Give the source another split.")
    columns = []
    for what, files in (("image", tables.images), ("mask", tables.masks)):
        paired = dict(zip(stems, layout.pair_by_stem(stems, files), strict=True))
        absent = [stem for stem, name in paired.items() if not name]
        layout.refuse_unpaired(path, absent, "name", f"with no {what}. Restore or unlist them.")
        columns.append(list(filter(None, paired.values())))
    return columns[0], columns[1]


def _all_pairs(folders: tuple[str, str], tables: StemTables) -> tuple[list[str], list[str]]:
    images, masks = list(tables.images.values()), layout.pair_by_stem(tables.images, tables.masks)
    layout.refuse_mixed_parts(folders[0], images)
    remedy = "Add or remove files, or give the source the suffix of the masks' names."
    alone = [image for image, mask in zip(images, masks, strict=True) if not mask]
    layout.refuse_unpaired(folders[0], alone, "image", f"with no mask in {folders[1]}. {remedy}")
    alone = list(set(tables.masks.values()).difference(masks))
    layout.refuse_unpaired(folders[1], alone, "mask", f"with no image in {folders[0]}. {remedy}")
    return images, list(filter(None, masks))


def list_masks(
    source: MaskFolders, decoder: DecodeImage | None, endings: Sequence[str]
) -> SourceListing:
    """List a `masks` source, whose images have these endings, and which `decoder` is to decode."""
    chooser = PartChooser(source.split)
    top, masks_top = _given_folders(source, chooser)
    listed = _list_file(source, top, chooser)
    folders = (top, masks_top) if listed else (chooser.descend(top), chooser.descend(masks_top))
    chooser.confirm(source.path)
    if len(purposes(map(os.path.basename, folders))) > 1:
        raise InputError(
            f"{folders[0]} and {folders[1]} are of different parts. Name one's folders."
        )
    images = layout.files_below(folders[0], endings)
    found = layout.files_below(folders[1], DecodeImage.endings)
    tables = stem_tables(folders, images, found, source.suffix)
    images, masks = _listed_pairs(listed, tables) if listed else _all_pairs(folders, tables)
    used = {*tables.masks.values(), *(tables.images.values() if top == masks_top else ())}
    others, why = [name for name in found if name not in used], f" not named *{tables.suffix}.*"
    notes = ignored_note(len(others), "file", f" in {folders[1]}{why}", "".join(others[:1]))
    if tables.suffix.endswith("labelids"):
        notes += ("These masks have Cityscapes' 34 raw ids, and not the 19 that models train on.",)
    catalog = SampleCatalog.of(images)
    image_files = FileField(source.field, folders[0], catalog.keys).listed()
    mask_files = FileField("mask", folders[1], string_array(masks)).listed()
    watched = [*(f"{folders[1]}/{name}" for name in masks), folders[1], *filter(None, [listed])]
    return SourceListing(
        catalog,
        folders[0],
        (image_files, mask_files),
        notes=notes,
        annotations=MaskSizeCheck(decoder, source.field, mask_files, source.exif),
        annotation_files=string_array(watched),
    )
