"""Detecting a COCO, YOLO or segmentation dataset, and choosing the stages for its task."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppa.errors import BadValueError, InputError
from ppa.ops.decoders.image_files import exif_orientation
from ppa.ops.image_decoding import DecodeImage
from ppa.ops.mask import DecodeMask
from ppa.pipeline.sources import PERSON_MIRRORED, Coco
from ppa.sources.annotated import coco_layout, masks, yolo_layout
from ppa.sources.annotated.coco import declared_mirror_order, keypoint_count
from ppa.sources.annotated.coco_json import read_coco
from ppa.sources.annotated.layout import PartChooser, files_below
from ppa.sources.bundled_specs import bundled_stages
from ppa.sources.listing import SourceListing
from ppa.sources.paths.search import pattern_of
from ppa.sources.starter.detect import DetectedSource, first_lines
from ppa.storage.locations import storage_path

_OBJECT_OPTIONS: dict[str, dict[str, Any]] = {
    "detection": {},
    "instance-segmentation": {"masks": True},
    "segmentation": {"masks": True, "boxes": False},
    "keypoints": {"keypoints": True},
}
ANNOTATION_TASKS = tuple(_OBJECT_OPTIONS)

_COCO_SIGNS = {
    "masks": re.compile(rb'"segmentation"\s*:\s*(\{|\[\s*[\[\d])'),
    "keypoints": re.compile(rb'"keypoints"\s*:\s*\[\s*[^\]\s]'),
}
_YOLO_LINE = re.compile(rb"\W*\d+(\.0*)?(\s+[-+.\de]+){4,}", re.I)
_FILES_TRIED, _HEADER_BYTES = 200, 2**17


def _some(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: len(paths) // _FILES_TRIED + 1]


def _object_source(source: dict[str, Any], has: set[str], task: str | None) -> DetectedSource:
    """The source and stages for a task. `has` says which of masks and keypoints were seen."""
    fitting = [it for it, options in _OBJECT_OPTIONS.items() if has >= options.keys() - {"boxes"}]
    chosen = task or "detection"
    if chosen == "segmentation":
        stages = bundled_stages(chosen).replace("decode_mask", "decode_class_mask")
    else:
        stages = bundled_stages("detection")
    if chosen == "instance-segmentation":
        stages = re.sub("(.*)decode_image.*\n", r"\g<0>\1decode_instance_masks\n", stages)
    source |= _OBJECT_OPTIONS[chosen]
    return DetectedSource(source, "image", stages=stages, tasks=tuple(fitting))


def _with_skeleton(found: DetectedSource, count: int, order: list[int] | None) -> DetectedSource:
    """Spell out how the keypoints are mirrored, or if that is not known, leave the flip out."""
    if order:
        mirrored = {} if tuple(order) == PERSON_MIRRORED else {"mirrored": order}
        return found._replace(source=found.source | mirrored)
    note = (
        "Nothing says which keypoints are left and right, so the spec has no flip. Correct the "
        "source's mirrored before you add one."
    )
    return found._replace(
        source=found.source | {"mirrored": list(range(count))},
        stages=re.sub(".*random_flip.*\n", "", found.stages),
        notes=(note,),
    )


def _coco_source(path: str, task: str | None, files: list[str]) -> DetectedSource:
    """The source for a COCO file, or for a folder with these `files`."""
    file, _ = coco_layout.find_annotations(Coco(path=path, keypoints=task == "keypoints"))
    ends = coco_layout.file_ends(file)
    has = {name for name, sign in _COCO_SIGNS.items() if sign.search(ends)}
    has |= {"keypoints" for name in files if "keypoints" in name.lower()}
    found = _object_source({"type": "coco", "path": file}, has, task)
    if task != "keypoints":
        return found
    document = read_coco(file, masks=False, keypoints=True)
    return _with_skeleton(found, keypoint_count(document), declared_mirror_order(document))


def _has_yolo_labels(path: str) -> bool:
    """Whether the text files that lie where YOLO's labels would are mostly such labels."""
    with contextlib.suppress(InputError):
        folder = yolo_layout.labels_folder(images := yolo_layout.images_folder(path, PartChooser()))
        names = list(filter(yolo_layout.is_label_file, files_below(folder, [".txt"])))
        if names and files_below(images, DecodeImage.endings):
            lines = [line for it in _some(names) for line in first_lines(f"{folder}/{it}")]
            return 2 * sum(bool(_YOLO_LINE.fullmatch(line)) for line in lines) > len(lines)
    return False


def _is_yolo(settings: yolo_layout.YoloSettings | None) -> bool:
    keys = settings.entries if settings else {}
    return "train" in keys and ("names" in keys or "nc" in keys)


def _yolo_source(path: str, task: str | None) -> DetectedSource:
    settings, _, labels, _ = yolo_layout.find_yolo_files(path, None, DecodeImage.endings)
    lines = [line for it in _some(list(filter(None, labels.values()))) for line in first_lines(it)]
    shape = settings.numbers("kpt_shape") if settings else None
    has = {"keypoints"} if shape else {"masks" for line in lines if len(line.split()) > 5}
    found = _object_source({"type": "yolo", "path": path}, has, task)
    if any(exif_orientation(_header(it)) != 1 for it in _some(list(labels))):
        found = found._replace(
            stages=found.stages.replace("decode_image", "decode_image: {exif: apply}", 1)
        )
    if settings and shape and task == "keypoints":
        return _with_skeleton(found, shape[0], settings.numbers("flip_idx"))
    return found


def _header(path: str) -> bytes:
    file = storage_path(path)
    return file.read_range(0, size) if (size := min(file.stat().st_size, _HEADER_BYTES)) else b""


def _detect_masks(path: str) -> DetectedSource | None:
    """Two folders must have most stems in common, or else be classes that are named so."""
    with contextlib.suppress(InputError):
        folders = masks.find_folders(path, PartChooser())
        names = {folder: files_below(folder, DecodeImage.endings) for folder in set(folders)}
        tables = masks.stem_tables(folders, names[folders[0]], names[folders[1]])
        sizes = len(tables.images), len(tables.masks)
        if 2 * tables.pairs > (max if folders[0] == folders[1] else min)(sizes):
            source, stages = {"type": "masks", "path": path}, bundled_stages("segmentation")
            return DetectedSource(source, "image", stages=stages, tasks=("segmentation",))
    return None


def detect_annotations(path: str, task: str | None) -> DetectedSource | None:
    """The source and the stages for a dataset of images with annotations, if `path` is one."""
    if pattern_of(path):  # a glob or one file, whose folder one may have no right to list
        if not storage_path(path).is_file():
            return None
        if path.lower().endswith(".json"):
            return _coco_source(path, task, []) if coco_layout.looks_like_coco(path) else None
        return _yolo_source(path, task) if _is_yolo(yolo_layout.find_settings(path)) else None
    if task == "segmentation" and (found := _detect_masks(path)):
        return found
    if files := coco_layout.coco_files(path):
        return _coco_source(path, task, files)
    if _is_yolo(yolo_layout.find_settings(path)) or _has_yolo_labels(path):
        return _yolo_source(path, task)
    return None if task else _detect_masks(path)


def black_and_white_note(listing: SourceListing) -> tuple[str, ...]:
    """A note if the first mask is of 0 and 255, which the spec's `fill` would hide from a loss."""
    with contextlib.suppress(BadValueError):
        (path,) = listing.spans[1].paths(np.arange(1))
        mask = DecodeMask().apply(storage_path(path).read_bytes(), np.empty(0))
        if np.unique(mask).tolist() == [0, 255]:
            return (
                f"{path} has only 0 and 255, and the spec pads with 255 for the loss to ignore. "
                "If 255 is your foreground, give decode_mask fill: 0, and train on mask > 0.",
            )
    return ()
