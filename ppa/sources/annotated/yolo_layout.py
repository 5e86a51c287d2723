"""Finding a YOLO dataset's settings, its images, and the label file of each."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from ppa.errors import InputError
from ppa.sources.annotated import layout
from ppa.sources.annotated.layout import PartChooser, below, entry_named, folder_entries
from ppa.sources.annotated.objects import MAX_CLASSES
from ppa.sources.paths.held_out import is_only_purpose
from ppa.storage.locations import storage_path

_SETTINGS_ENDINGS = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_PARTS = ("train", "val", "test", "minival")


@dataclass(frozen=True)
class YoloSettings:
    """What a dataset's `data.yaml` says."""

    path: str
    entries: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> "YoloSettings":
        # Every value stays text, or a class called `no` would be false.
        try:
            entries = yaml.load(layout.read_annotation_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            reason = " ".join(str(error).replace('in "<unicode string>", ', "").split())
            raise InputError(f"{path} is not valid YAML: {reason:.200}. Correct it.") from None
        return cls(path, entries if isinstance(entries, dict) else {})

    def numbers(self, key: str) -> list[int] | None:
        """A list of whole numbers such as `flip_idx`, if the file has it."""
        if not (value := self.entries.get(key)):
            return None
        if not (isinstance(value, list) and all(map(_is_count, value))):
            raise InputError(f"{self.path}: {key} must be a list of whole numbers. Correct it.")
        return list(map(int, value))

    @property
    def names(self) -> list[str] | None:
        names, count = self.entries.get("names"), self.entries.get("nc")
        if isinstance(names, dict):
            names = [names.get(str(number)) for number in range(len(names))]
        if not names:
            return list(map(str, range(int(str(count))))) if _is_count(count) else None
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise InputError(f"{self.path}: names must list each class, from 0 on. Correct it.")
        return names

    def places(self, chooser: PartChooser) -> list[str]:
        """The folders of images, or the lists of them, of one part."""
        parts = [key for key in _PARTS if self.entries.get(key) not in (None, "", "null", "~")]
        if not parts:
            return []
        entry = self.entries[chooser.choose(self.path, parts)]
        return [self._find(str(it)) for it in (entry if isinstance(entry, list) else [entry])]

    def _find(self, entry: str) -> str:
        """`path` is often of another machine, and Roboflow's exports have a `../` too many."""
        beside = os.path.dirname(self.path)
        root = below(beside, str(self.entries.get("path") or "."))
        tried = below(root, entry), below(beside, entry), below(beside, entry.removeprefix("../"))
        for place in tried:
            if storage_path(place).is_file() or layout.is_folder(place):
                return place
        raise InputError(f"{self.path} names {entry}, but {tried[0]} does not exist. Correct it.")


def _is_count(value: object) -> bool:
    return isinstance(value, str) and value.isdecimal() and float(value) < MAX_CLASSES


def find_settings(path: str) -> YoloSettings | None:
    """The YAML file at `path`, or the one in that folder which describes a dataset."""
    if storage_path(path).is_file():
        return YoloSettings.read(path) if path.lower().endswith(_SETTINGS_ENDINGS) else None
    names = [it for it in folder_entries(path)[1] if it.lower().endswith(_SETTINGS_ENDINGS)]
    if usual := entry_named("data.yaml", names):
        return YoloSettings.read(below(path, usual))
    texts = {name: layout.read_annotation_text(below(path, name)) for name in names}
    found = [it for it, text in texts.items() if re.search(r"^(names|nc)\s*:", text, re.M)]
    if len(found) > 1:
        raise InputError(f"{path} holds {' and '.join(found)}. Name one as the source's path.")
    return YoloSettings.read(below(path, found[0])) if found else None


def labels_folder(images: str) -> str:
    """As Ultralytics finds it: `labels` in place of the path's last `images`, or else beside."""
    parts = images.split("/")
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() == "images":
            above = "/".join(parts[:depth])
            name = entry_named("labels", folder_entries(above or "/")[0])
            return "/".join([above, name, *parts[depth + 1 :]]) if name else images
    return images


def images_folder(folder: str, chooser: PartChooser) -> str:
    """The folder of one part's images, as in `images/train` or `train/images`."""
    if not (name := entry_named("images", folder_entries(folder)[0])):
        folder = chooser.descend(folder)
        name = entry_named("images", folder_entries(folder)[0])
    return chooser.descend(below(folder, name)) if name else folder


def is_label_file(name: str) -> bool:
    """False of what tools leave among the labels."""
    base = os.path.basename(name).lower()
    is_list = base[:-4].isalpha() and is_only_purpose(base[:-4])
    return not (is_list or base in (*_NAME_LISTS, "labels.txt") or base.startswith("readme"))


def _pair(folder: str, endings: Sequence[str]) -> dict[str, str | None]:
    """Each image below a folder, with its label file if it has one."""
    if not (names := layout.files_below(folder, endings)):
        raise InputError(f"{folder} holds no images. Pass --data with the dataset's folder.")
    layout.refuse_mixed_parts(folder, names)
    labels, images = labels_folder(folder), layout.by_stem(folder, names)
    texts = layout.files_below(labels, [".txt"]) if layout.is_folder(labels) else []
    paired = layout.pair_by_stem(images, layout.by_stem(labels, texts))
    alone = list(filter(is_label_file, set(texts).difference(paired)))
    lack = f"with no image in {folder}. Restore the images, or remove those labels."
    layout.refuse_unpaired(labels, alone, "label file", lack)
    pairs = zip(names, paired, strict=True)
    return {f"{folder}/{name}": label and f"{labels}/{label}" for name, label in pairs}


def _pair_listed(listing: str, endings: Sequence[str]) -> dict[str, str | None]:
    """The same for the images that a text file lists."""
    in_folder, pairs = defaultdict[str, list[str]](list), dict[str, str | None]()
    for line in layout.listed_lines(listing):
        path = below(os.path.dirname(listing), line)
        in_folder[os.path.dirname(path)].append(path)
    for folder, paths in in_folder.items():
        found = _pair(folder, endings) if layout.is_folder(folder) else {}
        absent = [path for path in paths if path not in found]
        layout.refuse_unpaired(listing, absent, "image", "with no file. Restore or unlist them.")
        pairs |= {path: found[path] for path in paths}
    return pairs


class YoloFiles(NamedTuple):
    """The files of one part of a YOLO dataset."""

    settings: YoloSettings | None
    names: list[str] | None
    """Of the classes, if any file lists them."""
    labels: dict[str, str | None]
    """By its path, each image's label file if it has one."""
    others: list[str]
    """The other files and the folders whose change may change an annotation."""


def find_yolo_files(path: str, split: str | None, endings: Sequence[str]) -> YoloFiles:
    """Find the images and labels of a dataset's folder, its YAML file, or a list of images."""
    settings, chooser, labels = find_settings(path), PartChooser(split), dict[str, str | None]()
    top = os.path.dirname(settings.path) if settings else path
    places = (settings and settings.places(chooser)) or [top]
    for place in places:
        is_list = storage_path(place).is_file()
        folder = place if is_list else images_folder(place, chooser)
        labels |= (_pair_listed if is_list else _pair)(folder, endings)
    chooser.confirm(path)
    if not any(labels.values()):
        raise InputError(
            f"no image of {places[0]} has a label file. Each belongs in a folder labels beside the "
            "folder images, under its image's name and with the ending .txt."
        )
    folders = sorted({os.path.dirname(label) for label in labels.values() if label})
    near = (folders[0], os.path.dirname(folders[0]), top)
    lists = (below(folder, name) for folder in near for name in _NAME_LISTS)
    others, names = [*places, *folders], settings.names if settings else None
    if not names and (listed := next((it for it in lists if storage_path(it).is_file()), None)):
        others, names = [*others, listed], layout.listed_lines(listed)
    return YoloFiles(settings, names, labels, [*others, settings.path] if settings else others)
