"""Finding a dataset's folders and parts, and pairing its images with other files by their stems."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from ppa.errors import InputError
from ppa.ops.image_decoding import DecodeImage
from ppa.sources.file_hashes import naming_read_errors
from ppa.sources.paths import held_out
from ppa.sources.paths.search import FileSearch, mixed_parts_error
from ppa.sources.paths.walk import is_hidden_or_junk
from ppa.sources.starter.training_files import training_files
from ppa.sources.tables.text import read_text
from ppa.storage.locations import Url, is_url, storage_path
from ppa.units import format_count

_NAMED_IN_ERRORS = 3


def below(folder: str, *names: str) -> str:
    """Join names to a folder, and resolve any `..`. A URL never leaves its host."""
    relative = [name.replace("\\", "/") for name in names]
    if not is_url(folder):
        return os.path.normpath(os.path.join(folder, *relative))
    scheme, _, host, *key = folder.split("/", 3)
    return f"{scheme}//{host}{posixpath.normpath(posixpath.join('/', *key, *relative))}".rstrip("/")


def folder_entries(folder: str) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in a folder. An absent one has none."""
    if is_url(folder):
        found = {(key.partition("/")[0], "/" in key) for key in Url(folder).find()}
    elif os.path.isdir(folder):
        with naming_read_errors(folder), os.scandir(folder) as entries:
            found = {(entry.name, entry.is_dir()) for entry in entries}
    else:
        found = set()
    shown = sorted(entry for entry in found if not is_hidden_or_junk(entry[0]))
    return [it for it, is_dir in shown if is_dir], [it for it, is_dir in shown if not is_dir]


def is_folder(path: str) -> bool:
    return bool(Url(path).find()) if is_url(path) else os.path.isdir(path)


def has_images(names: Iterable[str]) -> bool:
    return any(name.lower().endswith(DecodeImage.endings) for name in names)


def entry_named(name: str, entries: Iterable[str]) -> str | None:
    """The entry of this lower-case name, in any letter case."""
    return next((entry for entry in entries if entry.lower() == name), None)


def files_below(folder: str, endings: Sequence[str]) -> list[str]:
    """The files at any depth with one of these endings, sorted and relative to the folder."""
    if not is_folder(folder):
        raise InputError(f"{folder} does not exist. Correct the source's options, or pass --data.")
    wanted = tuple(endings)
    return list(FileSearch(folder, lambda name: name.lower().endswith(wanted)))


def read_annotation_text(path: str) -> str:
    """A file's text, from UTF-8 or UTF-16."""
    try:
        with naming_read_errors(path):
            return read_text(path, None)
    except InputError as error:  # whose remedy is an option of tables
        raise InputError(re.sub(", or give the source its encoding.*", ".", str(error))) from None


def listed_lines(path: str) -> list[str]:
    """The filled lines of a list of names."""
    return [name for line in read_annotation_text(path).splitlines() if (name := line.strip())]


class PartChooser:
    """Picks the part of a dataset that a source's `split` names, or else the one for training."""

    def __init__(self, split: str | None = None) -> None:
        self.split, self._is_used = split, False

    def choose(self, where: str, names: Collection[str]) -> str:
        """The one of these files, folders or keys in `where` that stands for the part."""
        wanted = (self.split or "train").lower()
        fitting = [it for it in names if wanted in re.split("[/.]", it.lower())]
        if not self.split:
            fitting = fitting or training_files(list(names))
        else:
            word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])", re.I)
            fitting = fitting or list(filter(word.search, names))
            if not fitting and held_out.is_only_purpose(wanted) and wanted.isalpha():
                purpose = held_out.purpose_of(wanted)  # `val` finds `validation`
                fitting = [it for it in names if held_out.purpose_of(it) == purpose]
        if len(fitting) != 1:
            amount = "several parts that fit" if fitting else "no part named"
            raise InputError(
                f'{where} has {amount} "{wanted}", among {", ".join(sorted(names)[:8])}. '
                "Give the source a split that names one."
            )
        self._is_used = True
        return fitting[0]

    def descend(self, folder: str) -> str:
        """The folder itself, or if its folders are parts such as `train` and `val`, one of them."""
        names, files = folder_entries(folder)
        if not (
            names and (held_out.parts_among(names) or all(map(held_out.is_only_purpose, names)))
        ):
            return folder
        part = self.choose(folder, names)
        if not self.split and held_out.purpose_of(part) != "train" and has_images(files):
            raise mixed_parts_error(storage_path(folder), [part], "Move those into a folder train.")
        return below(folder, part)

    def confirm(self, path: str) -> None:
        """Refuse a `split` that has chosen nothing, or `val` would give the training data."""
        if self.split and not self._is_used:
            raise InputError(f'{path} has no parts, so none is "{self.split}". Leave split out.')


def refuse_mixed_parts(folder: str, images: Iterable[str]) -> None:
    if mixed := held_out.mixed_folders(images):
        raise mixed_parts_error(storage_path(folder), mixed, "Name one part's folder.")


def by_stem(folder: str, names: Iterable[str], suffix: str = "") -> dict[str, str]:
    """Each file by its stem: its name less the ending, and less the lower-case `suffix`."""
    found: dict[str, str] = {}
    for name in names:
        stem = name.rpartition(".")[0]
        stem = stem[: len(stem) - len(suffix)] if stem.lower().endswith(suffix) else stem
        if (other := found.setdefault(stem, name)) != name:
            raise InputError(
                f"{folder} has both {other} and {name}, so their annotations can't be told "
                "apart. Rename or remove one."
            )
    return found


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()


def pair_by_stem(stems: Collection[str], files: Mapping[str, str]) -> list[str | None]:
    """For each stem, its file if it has one. Letter case counts only where it tells two apart."""
    spare = {_folded(stem): name for stem, name in files.items() if stem not in stems}
    return [files.get(stem) or spare.pop(_folded(stem), None) for stem in stems]


def refuse_unpaired(folder: str, names: Collection[str], what: str, lack: str) -> None:
    """Raise an error that names these files, if there are any. `lack` ends with the remedy."""
    if names:
        some = ", ".join(sorted(names)[:_NAMED_IN_ERRORS])
        more = " and others" if len(names) > _NAMED_IN_ERRORS else ""
        raise InputError(f"{folder} has {format_count(len(names), what)} ({some}{more}) {lack}")
