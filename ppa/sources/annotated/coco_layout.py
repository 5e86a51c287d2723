"""Finding a COCO dataset's JSON file, and the folder of its images."""

import contextlib
import os
import re

from ppa.errors import InputError
from ppa.pipeline.sources import Coco
from ppa.sources.annotated.layout import PartChooser, below, folder_entries
from ppa.storage.locations import storage_path

_END_BYTES, _MOST_ENTRIES = 2**18, 32
_LIST = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_CATEGORY = re.compile(rb'"(categories|category_id|supercategory)"\s*:')
_OTHER_TASKS = re.compile("captions|panoptic|stuff|image_info", re.I)
_TASK_PREFIX = re.compile(r"(instances|(person_)?keypoints|stuff|annotations)[_-]", re.I)


def file_ends(path: str) -> bytes:
    """The start and the end of a file, less any zeros, so that UTF-16 is not missed."""
    with contextlib.suppress(OSError):
        size = (file := storage_path(path)).stat().st_size
        starts = {0, max(size - _END_BYTES, 0)} if size else set()
        ends = (file.read_range(start, min(size, _END_BYTES)) for start in sorted(starts))
        return b"".join(ends).replace(b"\0", b"")
    return b""


def looks_like_coco(path: str) -> bool:
    ends = file_ends(path)
    is_object = ends.lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")[:1] == b"{"
    return is_object and bool(_LIST.search(ends) and _CATEGORY.search(ends))


def coco_files(folder: str) -> list[str]:
    """The COCO files in a folder or one level below, except where each image has a JSON file."""
    inner, names = folder_entries(folder)
    found = []
    for prefix in ("", *(f"{name}/" for name in inner[:_MOST_ENTRIES])):
        names = folder_entries(below(folder, prefix))[1] if prefix else names
        jsons = [prefix + name for name in names if name.lower().endswith(".json")]
        jsons = [it for it in jsons if not _OTHER_TASKS.search(os.path.basename(it))]
        if len(jsons) <= _MOST_ENTRIES:
            found += [it for it in jsons if looks_like_coco(below(folder, it))]
    return found


def find_annotations(source: Coco) -> tuple[str, str]:
    """The JSON file, and the folder that the source's options are relative to."""
    chooser, folder = PartChooser(source.split), source.path
    if storage_path(source.path).is_file():
        folder, name = os.path.split(source.path)
        if source.annotations:
            raise InputError(f"{source.path} is a file, so leave annotations out of the source.")
        if source.split:
            raise InputError(
                f'{source.path} is the file of one part. For "{source.split}", make the '
                "dataset's folder the source's path, or pass that as --data."
            )
    elif not (name := source.annotations or ""):
        if not (names := coco_files(folder)):
            raise InputError(
                f"{folder} holds no COCO JSON file, or does not exist. Name the file as the "
                "source's path, or pass it as --data."
            )
        fitting = [it for it in names if ("keypoints" in it.lower()) == source.keypoints]
        name = chooser.choose(folder, fitting or names)
    chooser.confirm(below(folder, name))
    return below(folder, name), folder


def find_images(annotations: str, names: list[str]) -> str:
    """The first of the usual folders near a JSON file that has one of these images."""
    beside, file = os.path.split(annotations)
    part = _TASK_PREFIX.sub("", file.partition(".")[0])
    inner = (part, f"images/{part}", ".", "images", "data", "JPEGImages")
    folders = [below(beside, above, it) for above in (".", "..") for it in inner]
    for name in names:
        for folder in folders:
            if storage_path(below(folder, name)).is_file():
                return folder
    raise InputError(
        f"{annotations} lists the image {names[0]}, which is in none of the usual folders near it. "
        "Give the source the option images: the folder that the names are relative to."
    )
